"""The command line's flags, and how they turn into the options of `jit`."""

import dataclasses
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from ..output.terminal import printable

if TYPE_CHECKING:
    from ...ir.chip import Chip
    from ..loading import Loaded

Value = TypeVar("Value")
Setting = bool | int | float | str

_MOST_POINTS = 1000


def _flag(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


Inputs = Annotated[
    list[str] | None,
    _flag("--input", "[NAME=]FILE", "An array, as q=q.npy, or a .npz or .safetensors file of them. Repeatable."),
]
Seed = Annotated[
    int, typer.Option("--seed", min=0, metavar="N", help="Seeds the inputs that have neither an array nor a sample.")
]
Json = Annotated[bool, _flag("--json", None, "Print JSON instead of text.")]
Csv = Annotated[bool, _flag("--csv", None, "Print CSV instead of text.")]
Html = Annotated[str | None, _flag("--html", "FILE.html", "Save a page with the table, pictures and charts.")]
Together = Annotated[
    list[str] | None, _flag("--together", "A,B", "Swept names that take their values in step. Repeatable.")
]
MaxArea = Annotated[float | None, _flag("--max-area", "MM2", "Leave out the chips of a sweep that are larger.")]
Plot = Annotated[str | None, _flag("--plot", "FILE.svg", "Save cycles against area and energy, with Pareto fronts.")]
Picture = Annotated[
    str, typer.Option("--output", "-o", metavar="FILE.svg", help="The picture to write: .svg, .png, .pdf or .dot.")
]
View = Annotated[
    Literal["graph", "schedule", "floorplan", "roofline", "timeline"],
    typer.Option("--view", help="The kernels, their stages, their places on the chip, their rates, or one's firings."),
]
Kernel = Annotated[str | None, _flag("--kernel", "NAME", "Draw only this kernel or nest, in full.")]
Output = Annotated[str | None, _flag("--output", "FILE.npz", "Save the results as out0, out1, ...")]
Trace = Annotated[str | None, _flag("--trace", "FILE.json", "On rdu, save a timeline that Perfetto opens.")]
TimingOnly = Annotated[bool, _flag("--timing-only", None, "On rdu, count cycles without computing the results.")]
Baseline = Annotated[bool, _flag("--baseline", None, "Add a row for jax.jit of the same formula.")]
Check = Annotated[bool, _flag("--check", None, "Fail unless the results agree with the numpy back end.")]
After = Annotated[
    str | None, _flag("--after", "PASS", "The IR after this pass (or parse, or all) instead of after the last.")
]
Diff = Annotated[bool, _flag("--diff", None, "Print what each pass changed, or the one that --after names.")]
Plan = Annotated[bool, _flag("--plan", None, "Print how each kernel is mapped onto a GPU instead of the IR.")]
Explorer = Annotated[
    str | None,
    _flag("--html", "FILE.html", "Save a page that links the source, each pass, the decisions and the code."),
]
Code = Annotated[bool, _flag("--code", None, "Print what the back end generated instead of the IR.")]


@dataclass(frozen=True)
class Common:
    """What every command takes: a program, and how to compile it. Each field is a flag."""

    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A .hr or .hrir file, a bundled example, or model.py:function.")
    ]
    entry: Annotated[
        str | None, _flag("--entry", "NAME", "The function to compile; by default the last with a result type.")
    ] = None
    grad: Annotated[bool, _flag("--grad", None, "Take the program of its gradients instead.")] = False
    wrt: Annotated[list[str] | None, _flag("--wrt", "A,B", "With --grad, the parameters; by default all floats.")] = (
        None
    )
    backend: Annotated[str | None, _flag("--backend", "NAME", "xla, rdu (the emulator) or numpy (the reference).")] = (
        None
    )
    target: Annotated[str | None, _flag("--target", "NAME", "On xla, the device: cpu, hopper, ampere or tpu.")] = None
    chip: Annotated[str | None, _flag("--chip", "NAME", "On rdu: plasticine, sn40l, or a TOML file.")] = None
    chip_settings: Annotated[
        list[str] | None, _flag("--set", "KEY=VALUE", "A figure of the chip, as dram.channels=1. Repeatable.")
    ] = None
    sizes: Annotated[list[str] | None, _flag("--size", "AXIS=N", "The size of an axis. Repeatable.")] = None
    constants: Annotated[list[str] | None, _flag("--const", "NAME=X", "The value of a constant. Repeatable.")] = None
    types: Annotated[
        list[str] | None, _flag("--type", "NAME=TYPE", "The type of a parameter, or of out0, out1, ... Repeatable.")
    ] = None
    no_fuse: Annotated[bool, _flag("--no-fuse", None, "Keep one kernel for each pattern.")] = False
    no_pipeline: Annotated[bool, _flag("--no-pipeline", None, "One slot for each buffer; stages take turns.")] = False
    tile: Annotated[list[str] | None, _flag("--tile", "AXIS=N", "The tile of loops over an axis. Repeatable.")] = None
    buffers: Annotated[int | None, _flag("--buffers", "N", "The slots of each buffer between two workers.")] = None
    no_loop_kernels: Annotated[bool, _flag("--no-loop-kernels", None, "On rdu, launch each trip of a loop.")] = False
    donate: Annotated[list[str] | None, _flag("--donate", "NAME", "An input to update in place. Repeatable.")] = None
    shard: Annotated[
        list[str] | None, _flag("--shard", "AXES=N", "Spread axes over N devices, as head,hidden=8. Repeatable.")
    ] = None
    no_overlap: Annotated[bool, _flag("--no-overlap", None, "On rdu, make compute wait for each collective.")] = False
    deterministic: Annotated[bool, _flag("--deterministic", None, "The same bits at every call, on a GPU too.")] = False
    plugins: Annotated[list[str] | None, _flag("--plugin", "FILE.py", "Runs the passes in a file. Repeatable.")] = None
    passes: Annotated[str | None, _flag("--passes", "A,B,C", "The whole pipeline, with a plug-in's passes.")] = None

    def load(self) -> "Loaded":
        if self.wrt and not self.grad:
            raise typer.BadParameter("it chooses among gradients; add --grad", param_hint="--wrt")
        if not self.grad:
            return self._forward()
        from ..gradients import grad

        return grad(self._forward(), _names(self.wrt) or None)

    def _forward(self) -> "Loaded":
        if python := re.fullmatch(r"(.+\.py)(?::(\w*))?", self.file):
            from ..python_files import trace_file  # not at the top, which `--help` waits for

            return trace_file(python[1], python[2] or self.entry)
        from ..loading import load

        return load(self.file, self.entry)

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `jit` or `compare`."""
        return {
            "backend": self.backend,
            "target": self.target,
            "sizes": _assignments(self.sizes, int, "--size", "seq=4096"),
            "constants": _assignments(self.constants, _number, "--const", "window=256"),
            "types": self.given_types(),
            "fuse": not self.no_fuse,
            "pipeline": not self.no_pipeline,
            "tile": _assignments(self.tile, int, "--tile", "kv=64"),
            "buffers": self.buffers,
            "loop_kernels": not self.no_loop_kernels,
            "donate": _names(self.donate),
            "shard": {
                tuple(axis.strip() for axis in axes.split(",")): devices
                for axes, devices in _assignments(self.shard, int, "--shard", "head=4").items()
            },
            "overlap": not self.no_overlap,
            "deterministic": self.deterministic,
            "passes": self._passes(),
            "chip": self.chosen_chip(),
        }

    def given_types(self) -> dict[str, str]:
        return _assignments(self.types, str, "--type", "x=bf16")

    def points(self, together: Sequence[str] = ()) -> list[dict[str, Setting]]:
        """Every combination of the values that flags list, as in `--size seq=256,512`. The last varies fastest.

        The names in each of `together` count as one.
        """
        listed: dict[str, list[Setting]] = {}
        for field, sweepable in _SWEEPABLE.items():
            for name, text in _assignments(getattr(self, field), str, sweepable.flag, sweepable.example).items():
                if "," in text:
                    listed[sweepable.prefix + name] = sweepable.values(name, text)
        groups = _in_step(listed, [_names([text]) for text in together])
        if (count := math.prod(map(len, groups))) > _MOST_POINTS:
            raise typer.BadParameter(f"the sweep has {count:,} points, and the most is {_MOST_POINTS:,}")
        return [{name: ChainMap(*each)[name] for name in listed} for each in itertools.product(*groups)]

    def at(self, point: Mapping[str, Setting]) -> "Common":
        """The flags of one point of a sweep."""

        def chosen(text: str, prefix: str) -> str:
            name, _, value = text.partition("=")
            return f"{name}={point[prefix + name.strip()]}" if "," in value else text

        changes: dict[str, Any] = {
            field: [chosen(text, sweepable.prefix) for text in getattr(self, field) or ()]
            for field, sweepable in _SWEEPABLE.items()
        }
        return dataclasses.replace(self, **changes)

    def sweeps_the_chip(self) -> bool:
        return "chip_settings" in self._swept_fields()

    def sweeps_only_the_chip(self) -> bool:
        return self._swept_fields() == ["chip_settings"]

    def _swept_fields(self) -> list[str]:
        return [each for each in _SWEEPABLE if any("," in text.partition("=")[2] for text in getattr(self, each) or ())]

    def _passes(self) -> object:
        from .plugins import chosen_passes  # not at the top, which `--help` waits for

        return chosen_passes(self.plugins or (), self.passes)

    def chosen_chip(self) -> "str | Chip | None":
        settings = _assignments(self.chip_settings, str, "--set", "dram.channels=1")
        if not settings:
            return self.chip
        from ...backends.rdu.chip import DEFAULT_PRESET, load_chip  # not at the top, which `--help` waits for

        return load_chip(DEFAULT_PRESET if self.chip is None else self.chip, settings)


def _in_step(listed: Mapping[str, list[Setting]], together: list[list[str]]) -> list[list[dict[str, Setting]]]:
    """The settings of each group of names, and of each other name. Within a group, one name's values may repeat."""

    def wrong(reason: str) -> typer.BadParameter:
        return typer.BadParameter(printable(reason), param_hint="--together")

    homes: dict[str, list[str]] = {}
    for name, group in ((name, names) for names in together for name in names):
        if name not in listed:
            raise wrong(f"'{name}' is not swept; " + (f"these are: {', '.join(listed)}" if listed else "nothing is"))
        if len(group) < 2:
            raise wrong(f"'{name}' has nothing to move with; name two or more, between commas")
        if name in homes:
            raise wrong(f"'{name}' is named twice")
        if (count := len(listed[name])) != len(listed[group[0]]):
            raise wrong(f"'{name}' has {count} values, and '{group[0]}' has {len(listed[group[0]])}")
        homes[name] = group
    groups = []
    for names in dict.fromkeys(tuple(homes.get(name, [name])) for name in listed):
        rows = list(zip(*(listed[name] for name in names), strict=True))
        if len(set(rows)) < len(rows):
            raise typer.BadParameter(f"'{printable(','.join(names))}' lists a value twice")
        groups.append([dict(zip(names, row, strict=True)) for row in rows])
    return groups


def _names(texts: list[str] | None) -> list[str]:
    return [name.strip() for text in texts or () for name in text.split(",")]


def _assignments(texts: list[str] | None, read: Callable[[str], Value], flag: str, example: str) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        malformed = typer.BadParameter(f"'{printable(text)}' is not of the form {example}", param_hint=flag)
        if not name or not value:
            raise malformed
        if re.search(r",[^,=]+=", value):
            raise typer.BadParameter(f"'{printable(text)}' sets several names; repeat {flag} for each", param_hint=flag)
        if name in values:
            raise typer.BadParameter(f"'{printable(name)}' is given twice", param_hint=flag)
        try:
            values[name] = read(value)
        except ValueError:
            if "," in value:
                message = f"'{printable(text)}' lists several values, and only compare sweeps over them"
                raise typer.BadParameter(message, param_hint=flag) from None
            raise malformed from None
    return values


def _number(text: str) -> bool | int | float:
    if text in ("True", "False"):
        return text == "True"
    try:
        return int(text)
    except ValueError:
        return float(text)


def _figure(text: str) -> Setting:
    """Which type a key of the chip's file has is for the chip to say."""
    try:
        number = _number(text)
    except ValueError:
        return text
    return number if math.isfinite(number) and not isinstance(number, bool) else text


@dataclass(frozen=True)
class _Sweepable:
    flag: str
    example: str
    read: Callable[[str], Setting]
    prefix: str = ""  # of its names in a point, since an axis has both a size and a tile

    def values(self, name: str, text: str) -> list[Setting]:
        def wrong(reason: str) -> typer.BadParameter:
            return typer.BadParameter(f"'{printable(f'{name}={text}')}' {reason}", param_hint=self.flag)

        parts = [part.strip() for part in text.split(",")]
        if any(re.fullmatch(r"0\d\d", part) for part in parts):
            raise wrong("would be a sweep; write a large number without commas")
        try:
            values = [self.read(part) for part in parts]
        except ValueError:
            values = []
        if not values or "" in parts:
            raise wrong(f"is not of the form {self.example}")
        if any(isinstance(value, float) and not math.isfinite(value) for value in values):
            raise wrong("lists a value that is not finite")
        return values


_SWEEPABLE = {  # by their fields in `Common`
    "sizes": _Sweepable("--size", "seq=256,512", int),
    "constants": _Sweepable("--const", "window=128,256", _number),
    "tile": _Sweepable("--tile", "kv=32,64", int, prefix="tile."),
    "shard": _Sweepable("--shard", "head=2,4", int, prefix="shard."),
    "chip_settings": _Sweepable("--set", "dram.channels=1,2", _figure),
}
