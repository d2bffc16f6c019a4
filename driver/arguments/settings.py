"""The options of `jit` and `compare`, checked for type and range before anything is compiled."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, cast

from ...ir.errors import Error, did_you_mean
from ...ir.options import Options
from ...ir.text.source import normal_name
from ...passes.custom import listed
from ..compilation import is_ahead
from ..loading import Loaded, SavedProgram
from .routing import default_backend


@dataclass(frozen=True)
class Settings:
    """What the user chose. The front end reads the three mappings; the passes and the back end read `options`."""

    backend: str
    sizes: Mapping[str, int]
    constants: Mapping[str, Any]
    types: Mapping[str, Any]
    options: Options


_NAMES = ("backend", "sizes", "constants", "types", *(field.name for field in fields(Options)))


def read_settings(loaded: Loaded, given: Mapping[str, Any]) -> Settings:
    """Checks keyword options. Whether an axis, a constant or a target exists is for those who read them to say."""
    require_known(given)
    backend, target, chip, buffers = (given.get(name) for name in ("backend", "target", "chip", "buffers"))
    tile = read_mapping("tile", given.get("tile"))
    passes = _read_passes(given.get("passes"))
    named = listed(passes)
    is_listed = {name: name in named or not named or _is_past(name, loaded) for name in ("fuse", "metapipeline")}
    options = Options(
        passes=passes,
        target=None if target is None else _read_name("target", target),
        chip=None if chip is None else _read_chip(chip),
        fuse=read_switch("fuse", given.get("fuse", True)) and is_listed["fuse"],
        pipeline=read_switch("pipeline", given.get("pipeline", True)) and is_listed["metapipeline"],
        tile={axis: read_integer(f"the tile of '{axis}'", size, least=1) for axis, size in tile.items()},
        loop_kernels=read_switch("loop_kernels", given.get("loop_kernels", True)),
        donate=_read_parameters(loaded, given.get("donate")),
        shard=_read_shard(given.get("shard")),
        overlap=read_switch("overlap", given.get("overlap", True)),
        buffers=None if buffers is None else read_integer("buffers", buffers, least=1),
        deterministic=read_switch("deterministic", given.get("deterministic", False)),
    )
    if options.buffers is not None and not options.pipeline:
        raise Error("buffers cannot be set with pipeline off: each buffer then has one slot", repair="drop one of them")
    return Settings(
        backend=default_backend(loaded) if backend is None else _read_name("backend", backend),
        sizes=read_mapping("sizes", given.get("sizes")),
        constants=read_mapping("constants", given.get("constants")),
        types=read_mapping("types", given.get("types")),
        options=options,
    )


def require_known(options: Iterable[str]) -> None:
    for name in options:
        if name not in _NAMES:
            repair = did_you_mean(name, _NAMES) or f"the options are {', '.join(_NAMES)}"
            repair = "bind what is fixed with functools.partial" if name.startswith("static_arg") else repair
            raise Error(f"unknown option '{name}'", repair=repair)


def read_mapping(option: str, value: object) -> dict[str, Any]:
    """A copy, so that later changes to the user's dict cannot reach a program that is compiled later."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise Error(f"{option} must be a dict whose keys are names", repair=f"write {option}={{'name': value}}")
    return {normal_name(key): item for key, item in value.items()}


def read_integer(what: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or cast(int, value) < least:
        raise Error(f"{what} must be an integer from {least}, not {value!r}")
    return int(value)


def read_switch(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise Error(f"{option} must be True or False, not {value!r}")
    return value


def _read_shard(value: object) -> dict[tuple[str, ...], int]:
    repair = "write shard={'head': 4}, or shard={('head', 'hidden'): 8} for axes that share their devices"
    if not isinstance(value, Mapping | None):
        raise Error(f"shard must be a dict from axes to numbers of devices, not {value!r}", repair=repair)
    mesh = {}
    for key, devices in (value or {}).items():
        axes = key if isinstance(key, tuple) else (key,)
        if not axes or not all(isinstance(axis, str) for axis in axes) or axes in mesh:
            raise Error(f"shard must name each axis once, and {key!r} does not", repair=repair)
        mesh[axes] = read_integer(f"the number of devices for '{axes[0]}'", devices, least=1)
    return mesh


def _read_passes(value: Any) -> tuple[Any, ...]:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if value is not None and not (is_list and all(isinstance(each, str) or callable(each) for each in value)):
        message = f"passes must be a list of functions and of our passes' names, not {value!r}"
        raise Error(message, repair="write passes=[my_pass], or passes=['simplify', my_pass, 'fuse', 'tile']")
    return tuple(value or ())


def _is_past(pass_name: str, loaded: Loaded) -> bool:
    return isinstance(loaded, SavedProgram) and not is_ahead(pass_name, loaded.program)


def _read_parameters(loaded: Loaded, value: object) -> tuple[str, ...]:
    names = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise Error(f"donate must be names of parameters, not {value!r}", repair="write donate=('keys', 'values')")
    known = [parameter.name for parameter in loaded.parameters]
    for name in map(normal_name, names):
        if name not in known:
            raise Error(f"'{loaded.name}' has no parameter '{name}' to donate", loaded.span, did_you_mean(name, known))
    return tuple(map(normal_name, names))


def _read_chip(value: Any) -> object:
    from ...backends.rdu.chip import load_chip  # the other back ends have no need of it

    return load_chip(value)


def _read_name(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise Error(f"{option} must be a name, not {value!r}")
    return value
