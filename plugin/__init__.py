"""All that your own pass or back end should import. `docs/extending.md` describes it, and it stays compatible."""

from ..backends.hosted import HostedBackend as Backend
from ..ir.expr import Apply, Const, Dot, Expr, Index, Read, Reduce, Ref, TileEnd, apply, reduce
from ..ir.graph import Definition, Nest
from ..ir.options import Options
from ..ir.program import Program
from ..ir.schedule import Assign, Combine, Control, Controller, Kernel, Range, Stage, Store, Update
from ..ir.target import Target
from ..ir.types import DType, Tensor
from .expressions import as_text, meaning, nodes, rewrite, substitute
from .graphs import inlined, map_nests, regroup
from .marks import register, replaces
from .schedules import LoopBuilder, fits, map_kernels, workers

__all__ = [
    "Apply", "Assign", "Backend", "Combine", "Const", "Control", "Controller", "DType", "Definition", "Dot", "Expr",
    "Index", "Kernel", "LoopBuilder", "Nest", "Options", "Program", "Range", "Read", "Reduce", "Ref", "Stage", "Store",
    "Target", "Tensor", "TileEnd", "Update", "apply", "as_text", "fits", "inlined", "map_kernels", "map_nests",
    "meaning", "nodes", "reduce", "register", "regroup", "replaces", "rewrite", "substitute", "workers",
]  # fmt: skip
