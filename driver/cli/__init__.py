"""The `headrace` command. Each command imports the compiler for itself, so that `--help` need not wait for it."""

import atexit
import contextlib
import dataclasses
import gc
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ... import __version__
from ...ir.errors import Error
from ..interrupts import INTERRUPTED
from ..output.terminal import printable
from . import flags
from .streams import FAILED, guarded_streams
from .watchdog import exiting_on_interrupt

_GC_THRESHOLDS = (20_000, 50)  # at Python's own, a short command spends a tenth of its time collecting

app = typer.Typer(
    help="Compiles parallel patterns into fused, tiled and metapipelined kernels. Try: headrace compare attention",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help starts faster, and usage errors quote the user's words
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    gc.set_threshold(*_GC_THRESHOLDS)
    atexit.register(gc.freeze)  # spares the exit a last search of every object
    with guarded_streams():
        app(prog_name="headrace")


def _print_version(wanted: bool) -> None:
    if wanted:
        _print(__version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Typer takes the flags that come before a command from this signature."""


def _command(body: Callable[..., None]) -> Callable[..., None]:
    """Registers a command whose first parameter is a `Common`, and prints its errors without a traceback.

    Typer reads flags from a signature, so it is shown one with the fields of `Common` in that parameter's place.
    """
    shared = inspect.signature(flags.Common).parameters
    own = list(inspect.signature(body).parameters.values())[1:]

    def command(**values: Any) -> None:
        common = flags.Common(**{name: values.pop(name) for name in shared})
        try:
            body(common, **values)
        except Error as error:
            _print(str(error), to_stderr=True)
            raise typer.Exit(FAILED) from None
        except MemoryError:
            _print("error: out of memory", to_stderr=True)
            raise typer.Exit(FAILED) from None
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(body.__name__, help=body.__doc__)(command)
    return body


def _print(text: str, to_stderr: bool = False) -> None:
    """`main` reports a failure to print, which here would hide an error that is already on its way."""
    with contextlib.suppress(OSError):
        typer.echo(printable(text.rstrip("\n"), keep="\n\t"), err=to_stderr)


@_command
def compare(
    common: flags.Common,
    inputs: flags.Inputs = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    as_csv: flags.Csv = False,
    html: flags.Html = None,
    timing_only: flags.TimingOnly = False,
    baseline: flags.Baseline = False,
    together: flags.Together = None,
    max_area: flags.MaxArea = None,
    plot: flags.Plot = None,
) -> None:
    """Run unfused, fused and metapipelined, on xla and rdu.

    To sweep, list values: --size seq=256,512,1024. So can --const, --tile, --shard and --set.
    """
    if as_json and as_csv:
        raise typer.BadParameter("both would be printed; drop --csv or --json", param_hint="--csv")
    points = common.points(together or ())
    for flag, value in (("--plot", plot), ("--max-area", max_area)):
        if value is not None and not common.sweeps_the_chip():
            message = "it is for a sweep of the chip, as with --set dram.channels=1,2,4"
            raise typer.BadParameter(message, param_hint=flag)
    if max_area is not None and not max_area > 0:
        raise typer.BadParameter("it must be above 0", param_hint="--max-area")
    if common.sweeps_only_the_chip() and common.backend is None and common.target is None:
        common = dataclasses.replace(common, backend="rdu")  # the rows of xla would be the same at every point
    from ..output import files, spreadsheet
    from ..pictures.picture import writable_format
    from . import progress, sweeping
    from .input_files import read_inputs

    loaded = common.load()
    if html is not None:
        files.require_writable(html, ".html")
    if plot is not None:
        writable_format(plot, is_graph=False)
    kept = points if max_area is None else sweeping.within_area(common, points, max_area)
    job = sweeping.Job(common, read_inputs(loaded, inputs or (), common.given_types()), seed, timing_only, baseline)
    with exiting_on_interrupt(), progress.showing_progress() as show_progress:
        results = sweeping.swept(job, loaded, kept, html is not None, show_progress)
    results = dataclasses.replace(results, too_large=[each for each in points if each not in kept])
    try:
        if html is not None:
            from .page import comparison_page

            files.write_bytes(html, comparison_page(results).encode())
        if plot is not None:
            from ..pictures.charts import designs

            designs(results.designs).save(plot)
    finally:  # last, so that a reader who closes the pipe does not cost the page; and after a full disk too
        records = results.records()
        _print(
            json.dumps(records, indent=2) if as_json else spreadsheet.format_csv(records) if as_csv else str(results)
        )
    if not results.is_complete:
        raise typer.Exit(FAILED)


@_command
def run(
    common: flags.Common,
    inputs: flags.Inputs = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    timing_only: flags.TimingOnly = False,
    output: flags.Output = None,
    check: flags.Check = False,
    trace: flags.Trace = None,
) -> None:
    """Run a program and print its report."""
    if timing_only and (check or output is not None):
        raise typer.BadParameter("it computes no results for --check or --output", param_hint="--timing-only")
    from ...backends.protocol import Request
    from .. import compilation
    from ..arguments import binding, routing, settings
    from ..measure import agreement, profiling
    from ..output import files
    from . import progress
    from .input_files import read_inputs

    options = common.options()
    loaded = common.load()
    chosen = settings.read_settings(loaded, options)
    request = Request(timing_only=timing_only, trace=trace is not None)
    routing.require_suitable(chosen.backend, loaded, chosen.options)
    routing.require_capable(chosen.backend, request)
    if output is not None:
        files.require_writable(output, ".npz")
    if trace is not None:
        files.require_writable(trace, ".json")
    arguments = binding.bind(loaded, (), read_inputs(loaded, inputs or (), common.given_types()))
    program = binding.elaborate(loaded, chosen, arguments)
    compiled = compilation.compile_program(program, chosen.backend, chosen.options)
    with exiting_on_interrupt(), progress.showing_progress() as show_progress:
        request = dataclasses.replace(request, progress=show_progress)
        report, measurement, culprit = profiling.profile(loaded, compiled, arguments, request, seed=seed, check=check)
    try:
        if trace is not None:  # before the check, since a timeline helps to explain a failed one
            files.write_trace(trace, measurement)
        if report.error is not None:
            agreement.require_agreement(program, report.error, culprit)
        if output is not None and report.outputs is not None:
            files.write_outputs(output, report.outputs)
    finally:  # last, so that a reader who closes the pipe does not cost the files; and after a failed check too
        _print(json.dumps(report.to_dict(), indent=2) if as_json else str(report))


@_command
def show(
    common: flags.Common,
    after: flags.After = None,
    code: flags.Code = False,
    diff: flags.Diff = False,
    plan: flags.Plan = False,
    html: flags.Explorer = None,
) -> None:
    """Print the IR or the generated code, or save a page to explore.

    The IR can be edited, saved as .hrir and given to any command.
    """
    if html is not None:
        for flag, is_given in {"--after": after is not None, "--code": code, "--diff": diff, "--plan": plan}.items():
            if is_given:
                raise typer.BadParameter(f"the page holds all of them; drop {flag} or --html", param_hint=flag)
        _save_explorer(common, html)
        return
    if code and plan:
        raise typer.BadParameter("drop --plan or --code", param_hint="--plan")
    if (code or plan) and (after is not None or diff):
        flag, shown = "--diff" if diff else "--after", "code" if code else "plan"
        raise typer.BadParameter(f"the {shown} comes after every pass; drop {flag} or --{shown}", param_hint=flag)
    from ..jit import jit

    options = common.options()
    lowered = jit(common.load(), **options).lower()
    _print(lowered.plan() if plan else lowered.code() if code else lowered.diff(after) if diff else lowered.ir(after))


def _save_explorer(common: flags.Common, path: str) -> None:
    from .. import compilation
    from ..arguments import binding, routing, settings
    from ..explorer import explorer_page
    from ..output import files

    options = common.options()
    loaded = common.load()
    chosen = settings.read_settings(loaded, options)
    routing.require_suitable(chosen.backend, loaded, chosen.options)
    files.require_writable(path, ".html")
    compiled = compilation.compile_program(binding.elaborate(loaded, chosen, {}), chosen.backend, chosen.options)
    files.write_bytes(path, explorer_page(loaded, compiled).encode())


@_command
def explain(common: flags.Common) -> None:
    """Say why each kernel is as it is, and what bounds it."""
    from ..jit import jit

    options = common.options()
    _print(jit(common.load(), **options).lower().explain())


@_command
def draw(common: flags.Common, output: flags.Picture, view: flags.View = "graph", kernel: flags.Kernel = None) -> None:
    """Draw the graph, schedule, floor plan, roofline or timeline."""
    from ..jit import jit
    from ..pictures.picture import CHARTS, writable_format

    if view in ("floorplan", "timeline") and common.backend is None:
        common = dataclasses.replace(common, backend="rdu")
    options = common.options()
    writable_format(output, is_graph=view not in CHARTS)
    jit(common.load(), **options).lower().draw(view, kernel).save(output)
