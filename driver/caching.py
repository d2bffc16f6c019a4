"""A call that an earlier process has compiled runs that executable, and skips the passes, the emitter and XLA."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from ..backends import get_backend
from ..backends.protocol import Executable, Store
from ..ir.options import Options
from ..ir.program import Program
from ..ir.text.printer import format_program
from . import disk_cache
from .arguments.arrays import Array

Run: TypeAlias = Callable[[Sequence[Array]], tuple[Array, ...]]


def cached(program: Program, backend_name: str, options: Options, compile: Callable[[], Executable]) -> Run:
    """Nothing says what a user's own pass depends on, and a stored executable neither donates nor shards."""
    store, home = getattr(get_backend(backend_name), "store", None), disk_cache.folder()
    is_plain = not (
        options.donate or options.shard or program.mesh or program.donated or any(map(callable, options.passes))
    )
    if not (home and is_plain and store and store.is_for_the_device(options)):
        return compile()
    return _Cached(store, home, lambda: repr((_compiler(), options, format_program(program))), compile)


class _Cached:
    def __init__(self, store: Store, home: Path, key: Callable[[], str], compile: Callable[[], Executable]) -> None:
        self._store, self._home, self._key, self._compile = store, home, key, compile
        self._compiled: Executable | None = None
        self._loaded: Run | None = None

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        if self._compiled:
            return self._compiled(arrays)
        if not self._store.are_plain(arrays):
            self._compiled = self._compile()
            return self._compiled(arrays)
        return self._loaded(arrays) if self._loaded else self._first_call(arrays)

    def _first_call(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        key = self._key() + self._store.environment()
        if (data := disk_cache.read(self._home, key)) and (found := self._store.restored(data, arrays)):
            self._loaded, results = found
            return results
        compiled = self._compile()
        results = compiled(arrays)
        if data := self._store.stored(compiled, arrays):
            disk_cache.write(self._home, key, data)
        self._compiled = compiled
        return results


@functools.cache
def _compiler() -> list[tuple[str, int, int]]:
    """Each source file that has a say in what is generated, by its size and age, as Python's own cache goes."""
    root = Path(__file__).parents[1]
    patterns = "ir/**/*.py", "passes/**/*.py", "backends/*.py", "backends/xla/**/*.py", "driver/*.py"
    files = (each for pattern in patterns for each in root.glob(pattern))
    return sorted((str(each.relative_to(root)), (status := each.stat()).st_size, status.st_mtime_ns) for each in files)
