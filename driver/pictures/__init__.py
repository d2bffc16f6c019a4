"""Pictures of a program: its graph, its schedule and its floor plan through Graphviz, and charts of its runs.

`views` chooses what to draw. `steps` walks the program, and leaves the inside of a nest to `patterns` and that of a
kernel to `stages`. All three draw on a `canvas`. Every word in a Graphviz picture goes through `labels`.
The `floor_plan` needs no layout, and `charts` come from Matplotlib: `runs` chooses what they show.
"""
