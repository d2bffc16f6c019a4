"""The Python interface and the command line.

A program goes through `loading`, `arguments` (its options, back end and arrays) and `compilation`. `function` and
`lowered` put those steps behind `hr.jit`, and `cli` puts them behind the commands. `measure` runs and compares,
`explain` prints what the passes recorded, and `output`, `pictures` and `pages` show the results.
"""
