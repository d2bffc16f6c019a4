"""The Python interface and the command line.

A program goes through `loading`, `routing` (to a back end), `binding` (its arguments), `compilation` and `profiling`.
`function` and `comparison` put those steps behind `hr.jit` and `hr.compare`, and `cli` puts them behind the commands.
`sweep` repeats a comparison; `pictures` and `pages` show what came of it all.
"""
