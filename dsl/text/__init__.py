"""From the text of a `.hr` file to its syntax tree."""
