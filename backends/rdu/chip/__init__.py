"""From a preset's name or a TOML file, and settings on top, to a checked `Chip`.

The keys and their types are those of the dataclasses in `chip.py`, so a new field there is a new key here.
"""

from __future__ import annotations

import dataclasses
import numbers
import os
import re
import reprlib
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

from ....ir.chip import WORD_BYTES, Chip
from ....ir.errors import Error, Source, Span, did_you_mean
from ....ir.text.characters import pasted_character
from ....ir.text.source import on_disk, read_file, start_of

PRESETS = ("plasticine", "sn40l")
DEFAULT_PRESET = "plasticine"
VERSION = 1

_MAX_FILE_BYTES = 2**20
_MAX_LINE_CHARACTERS = 1000  # tomllib's time grows with the square of a dotted key's length


def _fields(record: type) -> dict[str, Any]:
    """The type of each. That of an optional table is the table's own."""
    return {name: (*get_args(kind), kind)[0] for name, kind in get_type_hints(record).items()}


def _keys(record: Any, prefix: str = "") -> Iterator[tuple[str, type, bool]]:
    """Each with its type, and whether a file may leave it out. A table comes before its keys."""
    for name, kind in _fields(record).items():
        yield prefix + name, kind, hasattr(record, name)
        yield from _keys(kind, f"{name}.") if dataclasses.is_dataclass(kind) else ()


KEY_TYPES = {key: kind for key, kind, _ in _keys(Chip) if not dataclasses.is_dataclass(kind)}
_OPTIONAL = {key for key, _, is_optional in _keys(Chip) if is_optional}
_TABLES = {key.partition(".")[0] for key in KEY_TYPES if "." in key}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}

# The upper limits are far above any real chip. They stop a slip of the finger from exhausting the host.
_USUAL_RANGE = (1, 4096)
_RANGES: dict[str, tuple[float, float]] = {
    "clock_ghz": (0.001, 1000),
    "launch_cycles": (0, 10**9),
    "grid.rows": (1, 256),
    "grid.columns": (1, 256),
    "pcu.count": (1, 2**15),
    "pcu.reduction_stages": (0, 4096),
    "pmu.count": (1, 2**15),
    "pmu.bank_bytes": (WORD_BYTES, 2**30),
    "network.hop_cycles": (0, 4096),
    "dram.channels": (1, 1024),
    "dram.capacity_bytes": (1, 2**48),
    "dram.burst_bytes": (WORD_BYTES, 4096),
    "dram.row_bytes": (WORD_BYTES, 2**20),
    "dram.banks": (1, 256),
    "dram.interleave_bytes": (WORD_BYTES, 2**20),
    "dram.clock_ns": (0.001, 1000),
    "dram.t_rtrs": (0, 4096),
    "dram.t_rfc": (0, 10**6),
    "dram.t_refi": (1, 10**9),
    "link.gigabytes_per_second": (0.001, 10**6),
    "link.latency_cycles": (0, 10**9),
    **{key: (0, 10**6) for key in KEY_TYPES if key.startswith(("energy.", "area."))},
}


@dataclass(frozen=True)
class _Entry:
    """The value of a key, and where the user's file gave it, if it did."""

    value: Any
    span: Span | None = None


def load_chip(chip: str | os.PathLike[str] | Chip, settings: Mapping[str, object] | None = None) -> Chip:
    """The chip that a preset's name or a TOML file describes, changed by `settings` such as `{"dram.channels": 1}`."""
    if settings is not None and not isinstance(settings, Mapping):
        raise Error(f"a chip's settings are a mapping, not {_shown(settings)}", repair='write {"dram.channels": 1}')
    entries = _entries_of(chip)
    for key, value in (settings or {}).items():
        _check_known(str(key), None)
        entries[key] = _Entry(_from_text(value, KEY_TYPES[key]) if isinstance(value, str) else value)
    for key in _missing(entries):
        raise Error(f"the chip has no '{key}'", repair=f"set every key of '{key.partition('.')[0]}', or none")
    loaded: Chip = _build(Chip, {key: _checked_value(key, entry) for key, entry in entries.items()})
    for keys, complaint, repair in _contradictions(loaded):
        raise Error(complaint, next(filter(None, (entries[key].span for key in keys)), None), repair)
    return loaded


def _entries_of(chip: object) -> dict[str, _Entry]:
    if isinstance(chip, Chip):
        return {key: _Entry(value) for key, value in _flatten(dataclasses.asdict(chip)) if value is not None}
    if not isinstance(chip, str | os.PathLike):
        raise Error(f"a chip is a preset's name, a path or a Chip, not {_shown(chip)}")
    if chip in PRESETS:
        # Without spans: when a preset's value clashes with the user's, it is the user's that needs mending.
        preset = _read_entries(Path(__file__).with_name(f"{chip}.toml"))
        return {key: _Entry(entry.value) for key, entry in preset.items()}
    if isinstance(chip, str) and re.fullmatch(r"[\w-]*", chip) and not os.path.isfile(chip):
        raise Error(f"unknown chip '{chip}'", repair=_suggest_preset(chip) + " Or give the path of a TOML file.")
    if (preset_name := Path(chip).stem) in PRESETS and not os.path.lexists(on_disk(os.fspath(chip))):
        repair = f"for the preset, write just '{preset_name}'"
        raise Error(f"no such file: '{os.fspath(chip)}'", start_of(os.fspath(chip)), repair)
    return _read_entries(chip)


def _suggest_preset(name: str) -> str:
    return did_you_mean(name.lower(), PRESETS) or f"the presets are {' and '.join(PRESETS)}."


def _read_entries(path: str | os.PathLike[str]) -> dict[str, _Entry]:
    source = read_file(path, _MAX_FILE_BYTES)
    if source is None:
        raise Error("the chip file is over the limit of 1 MB", start_of(os.fspath(path)))
    spans, top = _key_spans(source), Span(source, 1, 1)

    def span_of(key: str) -> Span:
        return spans.get(key) or spans.get(key.partition(".")[0]) or top

    given = {key: _Entry(value, span_of(key)) for key, value in _flatten(_parse(source))}
    version, base = given.pop("version", None), given.pop("base", None)
    if version is None:
        raise Error("the chip file has no 'version'", top, f"start it with: version = {VERSION}")
    if type(version.value) is not int:
        wanted = "a number with no decimal point" if isinstance(version.value, float) else "a number"
        found = "text in quotes" if isinstance(version.value, str) else _shown(version.value)
        raise Error(f"'version' must be {wanted}, not {found}", version.span, f"write version = {VERSION}")
    if version.value != VERSION:
        raise Error(f"'version' is {_shown(version.value)}, but only version {VERSION} can be read", version.span)
    if base is not None and base.value not in PRESETS:
        raise Error(f"'base' must name a preset, not {_shown(base.value)}", base.span, _suggest_preset(str(base.value)))
    for key, entry in given.items():
        _check_known(key, entry.span)
    entries = (_entries_of(base.value) if base else {}) | {"name": _Entry(Path(source.name).stem)} | given
    for key in _missing(entries):
        repair = 'add it, or start from a preset with base = "plasticine"'
        raise Error(f"the chip file has no '{key}'", span_of(key), repair)
    return entries


def _missing(given: Collection[str]) -> Iterator[str]:
    """An optional table is given whole, or not at all."""
    absent = _OPTIONAL.difference(key.partition(".")[0] for key in given)
    return (key for key in KEY_TYPES if key not in given and absent.isdisjoint((key, key.partition(".")[0])))


def _parse(source: Source) -> dict[str, Any]:
    lines = source.text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > _MAX_LINE_CHARACTERS and not line.lstrip().startswith("#"):
            raise Error(f"this line has over {_MAX_LINE_CHARACTERS:,} characters", Span(source, number, 1))
    try:
        return tomllib.loads(source.text)
    except RecursionError:
        raise Error("the chip file is nested too deeply", Span(source, 1, 1)) from None
    except tomllib.TOMLDecodeError as fault:
        # Before Python 3.14 the place is only in the message.
        reason, _, place = str(fault).rpartition(" (at ")
        line_number, column = map(int, re.findall(r"\d+", place) or (len(lines), len(lines[-1]) + 1))
        invalid = Error(f"the chip file is not valid TOML: {reason}", Span(source, line_number, column))
        raise pasted_character(source, line_number) or invalid from None


def _flatten(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if isinstance(value, dict) and name in _TABLES:
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def _key_spans(source: Source) -> dict[str, Span]:
    """Where each table and key is written, which tomllib does not say."""
    spans: dict[str, Span] = {}
    table = ""
    for number, line in enumerate(source.text.split("\n"), 1):
        if found := re.match(r"\s*\[+\s*([\w.-]+)", line):
            key, table = found[1], f"{found[1]}."
        elif found := re.match(r"""\s*["']?([\w.-]+)["']?\s*=""", line):
            key = table + found[1]
        else:
            continue
        span = Span(source, number, found.start(1) + 1, len(found[1]))
        spans.setdefault(key, span)
        spans.setdefault(key.partition(".")[0], span)
    return spans


def _check_known(key: str, span: Span | None) -> None:
    if key in KEY_TYPES:
        return
    if key in _TABLES:
        example = next(known for known in KEY_TYPES if known.startswith(f"{key}."))
        raise Error(f"'{key}' is a table, not a value", span, f"set one of its keys, such as '{example}'")
    in_other_tables = [known for known in KEY_TYPES if known.rpartition(".")[2] == key.rpartition(".")[2]]
    repair = did_you_mean(key, in_other_tables) or did_you_mean(key, [*KEY_TYPES, *_TABLES, "base"])
    raise Error(f"unknown chip key '{key}'", span, repair)


def _from_text(text: str, kind: type) -> object:
    """A value as `--set` gives it. Text that does not convert stays text, for the type check to report."""
    if kind is bool:
        return {"true": True, "false": False}.get(text.strip().lower(), text)
    for convert in (kind, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return text


def _checked_value(key: str, entry: _Entry) -> object:
    kind, value = KEY_TYPES[key], entry.value.item() if isinstance(entry.value, np.generic) else entry.value
    wrong_type = Error(f"'{key}' must be {_TYPE_NAMES[kind]}, not {_shown(value)}", entry.span)
    if kind in (bool, str):
        if not isinstance(value, kind):
            raise wrong_type
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type
    low, high = _RANGES.get(key, _USUAL_RANGE)
    number: Any = value
    if not low <= number <= high:  # written so that NaN fails too
        raise Error(f"'{key}' must be between {low:,} and {high:,}, not {_shown(value)}", entry.span)
    if kind is int and number != int(number):
        raise wrong_type
    return kind(number)


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "a number of over 20 digits" if isinstance(value, int) and abs(value) >= 10**20 else reprlib.repr(value)


def _build(record: Any, values: Mapping[str, object], prefix: str = "") -> Any:
    given = {*values, *(key.partition(".")[0] for key in values)}
    return record(
        **{
            name: _build(kind, values, f"{name}.") if dataclasses.is_dataclass(kind) else values[prefix + name]
            for name, kind in _fields(record).items()
            if prefix + name in given
        }
    )


def _contradictions(chip: Chip) -> Iterator[tuple[tuple[str, ...], str, str | None]]:
    """Values that are possible alone but not together: the keys at fault, a message and a repair."""
    grid, dram = chip.grid, chip.dram
    places = grid.rows * grid.columns
    for key, count, room in (
        ("pcu.count", chip.pcu.count, -(-places // 2)),
        ("pmu.count", chip.pmu.count, places // 2),
    ):
        if count > room:
            complaint = f"'{key}' is {count}, but a checkerboard of {grid.rows} x {grid.columns} has room for {room}"
            yield (key, "grid.rows", "grid.columns"), complaint, "lower it, or raise 'grid.rows' or 'grid.columns'"
    if chip.pmu.bank_bytes % WORD_BYTES:
        yield ("pmu.bank_bytes",), f"'pmu.bank_bytes' must be a multiple of a word's {WORD_BYTES} bytes", None
    for whole, part in (
        ("row_bytes", "burst_bytes"),
        ("interleave_bytes", "burst_bytes"),
        ("row_bytes", "interleave_bytes"),
    ):
        whole_bytes, part_bytes = getattr(dram, whole), getattr(dram, part)
        if whole_bytes % part_bytes:
            complaint = f"'dram.{whole}' ({whole_bytes}) must be a multiple of 'dram.{part}' ({part_bytes})"
            yield (f"dram.{whole}", f"dram.{part}"), complaint, None
    if dram.t_rfc >= dram.t_refi:
        complaint = f"'dram.t_rfc' ({dram.t_rfc}) must be less than 'dram.t_refi' ({dram.t_refi})"
        yield ("dram.t_rfc", "dram.t_refi"), complaint, "as it is, the memory would do nothing but refresh"
