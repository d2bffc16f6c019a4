"""HTML: the page of `compare --html`, and what a notebook shows. The templates escape all that they are given."""
