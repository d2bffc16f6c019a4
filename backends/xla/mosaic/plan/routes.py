"""Decides how each operand reaches shared memory, and in what form."""

from __future__ import annotations

from .....ir.analysis.rows import can_be_turned
from .....ir.errors import Unsupported
from .....ir.expr import Ref
from .....ir.schedule import Kernel
from .operands import Preparation, preparations
from .padding import MATRIX_ROWS, PaddedShapes
from .shared import WIDEST_SWIZZLE_BYTES, SharedForm, bulk_form, operand_form


def routes(
    kernel: Kernel, shapes: PaddedShapes, vectors: list[Ref]
) -> tuple[dict[Ref, SharedForm], dict[Ref, Preparation], dict[Ref, str]]:
    """The forms, the operands that threads prepare, and why the copy engine does not make each other load.

    Each demand below can cost the copy engine a load, which then makes demands of its own: so until none is left.
    """
    widest = dict.fromkeys(kernel.buffers, WIDEST_SWIZZLE_BYTES)
    refused: dict[Ref, SharedForm | str] = {}
    while True:
        loads = (each for each in shapes.transfers if not each.is_store)
        found = {each.ref: bulk_form(each, shapes, widest[each.ref]) for each in loads} | refused
        forms = {ref: form for ref, form in found.items() if isinstance(form, SharedForm)}
        prepared = preparations(kernel, shapes, vectors, delivered=forms)
        sources = ((ref, each.dims[0]) for each in prepared.values() for ref in each.consumes if ref in forms)
        if turned := [ref for ref, rows in sources if forms[ref].dims[1:] == (rows,) and not can_be_turned(ref.stored)]:
            refused |= {ref: f"would leave it transposed, which threads cannot undo for {ref.stored}" for ref in turned}
            continue
        for ref, each in prepared.items():
            if each.depths and (own := operand_form(each.dims, ref.stored, shapes, widest[ref])):
                forms[ref] = own
        exchanged = (arg for dot in shapes.crossing.values() for arg in dot.args if arg not in forms)
        for ref in [each for each in exchanged if isinstance(each, Ref)]:
            dims = tuple(sorted(shapes.span(ref), key=lambda index: index is not shapes.rows))
            if not (own := operand_form(dims, ref.stored, shapes, widest[ref])):
                raise Unsupported(f"the warpgroups cannot exchange a tile of the shape of '{ref.name}'")
            forms[ref] = own

        # A warpgroup prepares 64 rows at a time, and two operands that are both in shared memory have one swizzle.
        short = [each.dims[0] for each in prepared.values() if shapes.extents[each.dims[0]] % MATRIX_ROWS]
        tops = (each.dims[0] for each in shapes.transfers if each.ref in shapes.crossing)
        short += (index for index in tops if shapes.extents[index] % MATRIX_ROWS)
        products = (*shapes.products, *shapes.crossing.values())
        pairs = (pair for pair in map(shapes.operands, products) if all(ref in forms for ref in pair))
        unlike = [pair for pair in pairs if len({forms[ref].swizzle_bytes for ref in pair}) > 1]
        if not short and not unlike:
            return forms, prepared, {ref: why for ref, why in found.items() if isinstance(why, str)}
        for index in short:
            shapes.pad(index, MATRIX_ROWS)
        for pair in unlike if not short else ():
            widest |= {ref: min(widest[ref], *(forms[each].swizzle_bytes for each in pair)) for ref in pair}
