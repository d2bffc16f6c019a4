"""The patterns, views and scalar functions that the language starts with. `prelude.hr` builds on them."""
