"""Renders DOT from standard input with the `pygraphviz` wheel: `python render_script.py svg`.

It runs as a process of its own, like the system's `dot`. Graphviz is C: inside ours it would ignore Ctrl-C, warn on
standard error about the system's fonts, and take a notebook down with it if it crashed.
"""

import sys

import pygraphviz

if __name__ == "__main__":
    graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
    graph.has_layout = graph.graph_attr.get("layout") == "nop2"
    sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog=None if graph.has_layout else "dot"))
