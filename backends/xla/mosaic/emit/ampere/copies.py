"""Threads copy a tile between its array and shared memory. Beyond the array, they load zeros and store nothing.

Pallas has `cp.async` too, but only for tiles that lie wholly inside. Mosaic's interpreter gets plain forms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...plan.padding import THREADS
from ..elements import READ_ONLY, is_interpreted
from ..ptx import executed
from ..shared import InShared, Region
from .addresses import CHUNK_BYTES, DECLARATIONS, SCALAR, located, moved, passed, scalar, start_of

_Move = Callable[[str, str], str]  # from a place in shared memory and a guard, what is done with `[far]`


@dataclass(frozen=True)
class Copy:
    """Of a region, which goes in one slab of a tile from the row `top` on."""

    array: Any
    region: Region
    shared: InShared
    slab: int
    top: int
    may_overhang: bool

    def load(self, warpgroups: int, number: Any) -> None:
        """Every warpgroup starts its share. See `wait_for_loads`."""
        if is_interpreted():
            pl.when(number == 0)(self._load_plainly)
            return
        size = f"selp.b32 bits, {CHUNK_BYTES}, 0, is_inside;" if self.may_overhang else ""
        tail = f"{CHUNK_BYTES}, bits" if self.may_overhang else CHUNK_BYTES

        def move(place: str, guard: str) -> str:
            return f"{size} @{guard} cp.async.cg.shared.global {place}, [far], {tail};"

        self._run(READ_ONLY, move, warpgroups * THREADS, CHUNK_BYTES)

    def store(self, adds: bool) -> None:
        """By one warpgroup. The memory adds only one f32 for a thread, so there neighbours take neighbouring words."""
        if is_interpreted():
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(self._room, self.array.at[self.region])
            plgpu.wait_smem_to_gmem(0)
            return
        words, load, store = ("w0", "", "red.global.add") if adds else ("{w0, w1, w2, w3}", ".v4", "st.global.v4")

        def move(place: str, guard: str) -> str:
            return f"""and.pred is_due, is_inside, {guard};
                @is_due ld.shared{load}.f32 {words}, {place};
                @is_due {store}.f32 [far], {words};"""

        self._run(plgpu.RefType(), move, THREADS, 4 if adds else CHUNK_BYTES)

    @property
    def _starts(self) -> list[Any]:
        return [jnp.int32(each.start if isinstance(each, pl.Slice) else each) for each in self.region]

    @property
    def _sides(self) -> list[int]:
        """The axes of the array that the region spans."""
        return [axis for axis, each in enumerate(self.region) if isinstance(each, pl.Slice)]

    def _run(self, kind: Any, move: _Move, threads: int, unit_bytes: int) -> None:
        (types, values), text = passed(self.shared), "\n".join(self._lines(move, threads, unit_bytes))

        @plgpu.inline_mgpu(arg_types=(kind, *types, *[SCALAR] * len(self.region)))  # type: ignore[untyped-decorator]
        def copy(_: Any, array: Any, memory: Any, offset: Any, *starts: Any) -> None:
            operands = [mosaic.utils.memref_ptr(array), start_of(memory, offset), *map(scalar, starts)]
            executed(text, operands, "l" + ",r" * len(operands[1:]))

        copy(self.array, *values, *self._starts)

    def _lines(self, move: _Move, threads: int, unit_bytes: int) -> Iterator[str]:
        """`$0` is the array, `$1` the tile, and the rest are the starts. A pass takes rows of one column of blocks."""
        form, shape, (*down, last) = self.shared.form, self.array.shape, self._sides
        strides = [form.dtype.bytes_for(math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        height, width = self.region[down[0]].size if down else 1, self.region[last].size * strides[last]
        block, pitch = form.swizzle_bytes or width, strides[down[0]] if down else 0
        lanes = block // unit_bytes
        yield f"""{DECLARATIONS} .reg .b64 own, far; .reg .f32 w<4>; .reg .pred is_inside, is_ours, is_due, always;
            mov.pred always, 1; mov.pred is_inside, 1;
            mov.u32 thread, %tid.x; rem.u32 thread, thread, {threads};
            div.u32 row, thread, {lanes}; rem.u32 column, thread, {lanes}; mul.lo.u32 column, column, {unit_bytes};
            cvt.u64.u32 own, column; cvt.u64.u32 far, row; mad.lo.s64 own, far, {pitch}, own;
            add.s64 own, own, $0;"""
        for axis, stride in enumerate(strides):
            yield f"cvt.s64.s32 far, ${2 + axis}; mad.lo.s64 own, far, {stride}, own;"
        yield from located("first", form, "$1") if down else [".reg .b32 first; add.u32 first, column, $1;"]
        yield f"div.u32 column, column, {strides[last]};"
        for top in range(0, height, threads // lanes):
            is_short = top + threads // lanes > height
            yield f"setp.lt.u32 is_ours, row, {height - top};"
            for left in range(0, width, block):
                if self.may_overhang:
                    columns = shape[last] - left // strides[last]
                    yield f"add.s32 bits, ${2 + last}, column; setp.lt.s32 is_inside, bits, {columns};"
                    for axis in down:
                        yield f"add.s32 bits, ${2 + axis}, row; add.s32 bits, bits, {top};"
                        yield f"setp.lt.and.u32 is_inside, bits, {shape[axis]}, is_inside;"
                line, place = (
                    moved("first", form, self.top + top, self.slab * width + left) if down else ("", "[first]")
                )
                yield f"{line} add.s64 far, own, {top * pitch + left};"
                yield move(place, "is_ours" if is_short else "always")

    @property
    def _room(self) -> Any:
        shared, (*down, _) = self.shared, self._sides
        rows = (pl.ds(self.top, self.region[each].size) for each in down)
        return shared.memory.at[shared.slot, self.slab, *rows] if down else shared.memory.at[shared.slot]

    def _load_plainly(self) -> None:
        offsets, whole = dict(zip(self._sides, jnp.indices(self._room.shape), strict=True)), self.array[...]
        places = tuple(start + offsets.get(axis, 0) for axis, start in enumerate(self._starts))
        fill = 0 if self.may_overhang else None  # which is NaN, and so shows
        self._room[...] = whole.at[places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def wait_for_loads(but_the_last: int | None = None) -> None:
    """For this thread's own. They count in groups, each closed by `close_group`."""
    _emit("cp.async.wait_all;" if but_the_last is None else f"cp.async.wait_group {but_the_last};")


def close_group() -> None:
    _emit("cp.async.commit_group;")


def meet_in_block() -> None:
    _emit("bar.sync 0;")


def meet_in_warpgroup() -> None:
    if not is_interpreted():
        plgpu.inline_mgpu()(lambda _: mosaic.utils.warpgroup_barrier())()


def _emit(text: str) -> None:
    if not is_interpreted():
        plgpu.inline_mgpu()(lambda _: executed(text, [], ""))()
