"""The arrays that `--input` names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping

from ...dsl import Parameter
from ...dsl.signature import dtype_named
from ...ir.errors import Error
from ...ir.text.source import normal_name, on_disk
from ..arguments.arrays import Array
from ..arguments.binding import parameter_named
from ..loading import Loaded
from .array_files import StoredArray, list_arrays


def read_inputs(loaded: Loaded, flags: Iterable[str], types: Mapping[str, str] | None = None) -> dict[str, Array]:
    """The arrays of all `--input` flags, by parameter. Each flag is `name=file`, or a file that names its arrays."""
    wanted: dict[str, StoredArray] = {}
    origins: dict[str, str] = {}
    for flag in flags:
        for key, stored in _named_by(flag).items():
            name = parameter_named(loaded, key, origin=f"--input {flag} gives '{key}', but ")
            if name in wanted:
                raise Error(f"'{name}' is given twice: by --input {origins[name]} and by --input {flag}")
            wanted[name], origins[name] = stored, flag
    parameters = _retyped(loaded, types or {})
    return {name: stored.read_for(parameters[name]) for name, stored in wanted.items()}


def _named_by(flag: str) -> dict[str, StoredArray]:
    name, equals, path = flag.partition("=")
    if not (equals and name.isidentifier()) or os.path.exists(on_disk(flag)):
        contents = list_arrays(on_disk(flag))
        if not isinstance(contents, dict):
            raise Error(f"'{flag}' holds one array, without a name", repair=f"write --input NAME={flag}")
        if not contents:
            raise Error(f"'{flag}' holds no arrays")
        return contents
    contents = list_arrays(on_disk(os.path.expanduser(path)))  # not every shell expands a ~ that follows a =
    if not isinstance(contents, dict):
        return {name: contents}
    name, contents = normal_name(name), {normal_name(key): array for key, array in contents.items()}
    if name not in contents and len(contents) != 1:
        raise Error(f"'{path}' has no array called '{name}'", repair=f"it holds {', '.join(contents) or 'none'}")
    return {name: contents[name if name in contents else next(iter(contents))]}


def _retyped(loaded: Loaded, types: Mapping[str, str]) -> dict[str, Parameter]:
    """The parameters by name, with the types that `--type` gives them."""
    parameters = {parameter.name: parameter for parameter in loaded.parameters}
    for key, text in types.items():
        if parameter := parameters.get(normal_name(key)):
            parameters[parameter.name] = dataclasses.replace(parameter, dtype=dtype_named(text, parameter.span))
    return parameters
