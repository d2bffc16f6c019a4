"""HTML: the pages of `compare` and `show`, and what a notebook shows. The templates escape all that they are given."""
