"""The front end: from the text of a `.hr` file to the graph.

    source -> tokens -> parser -> syntax -> evaluator -> builder -> ir.Program

There is no separate type checker. The evaluator runs the program at compile time on symbolic tensors, which inlines
every function, folds every constant and checks every axis, and each pattern that it meets leaves a nest in the builder.
"""

from .module import Module, parse
from .signature import Parameter
from .text.source import make_source, read_source

__all__ = ["Module", "Parameter", "make_source", "parse", "read_source"]
