"""The `headrace` command. Each command imports the compiler for itself, so that `--help` need not wait for it."""

import dataclasses
import inspect
import io
import json
import sys
from collections.abc import Callable
from typing import Any

import typer

from ..ir.errors import Error
from . import flags
from .interrupts import INTERRUPTED, exiting_on_interrupt
from .terminal import printable

_FAILED = 1

app = typer.Typer(
    help="Compiles parallel patterns into fused, tiled and metapipelined kernels. Try: headrace compare attention",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help starts faster, and usage errors quote the user's words
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # names may be in any alphabet, whatever the terminal's
    app(prog_name="headrace")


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
            raise typer.Exit(_FAILED) from None
        except MemoryError:
            _print("error: out of memory", to_stderr=True)
            raise typer.Exit(_FAILED) from None
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None

    parameters = [*shared.values(), *own]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(body.__name__, help=body.__doc__)(command)
    return body


def _print(text: str, to_stderr: bool = False) -> None:
    """Flushes at once, so that a closed pipe is met here, where typer ends the program quietly."""
    typer.echo(printable(text.rstrip("\n"), keep="\n\t"), err=to_stderr)


@_command
def compare(
    common: flags.Common,
    inputs: flags.Inputs = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    timing_only: flags.TimingOnly = False,
) -> None:
    """Run unfused, fused and metapipelined, on xla and rdu."""
    from ..backends.protocol import Request
    from . import comparison, files, loading, progress

    options = common.options()
    loaded = loading.load(common.file, common.entry)
    arrays = files.read_inputs(loaded, inputs or ())
    with exiting_on_interrupt(), progress.showing_progress() as show_progress:
        request = Request(timing_only=timing_only, progress=show_progress)
        reports = comparison.run_comparison(loaded, options, arrays, seed, request)
    _print(json.dumps([report.to_dict() for report in reports], indent=2) if as_json else str(reports))
    if any(report.seconds is None for report in reports):
        raise typer.Exit(_FAILED)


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
    from ..backends.protocol import Request
    from . import agreement, binding, compilation, files, loading, profiling, progress, routing, settings

    options = common.options()
    loaded = loading.load(common.file, common.entry)
    chosen = settings.read_settings(loaded, options)
    request = Request(timing_only=timing_only, trace=trace is not None)
    routing.require_suitable(chosen.backend, loaded, chosen.options)
    routing.require_capable(chosen.backend, request)
    if output is not None:
        files.require_writable(output, ".npz")
    if trace is not None:
        files.require_writable(trace, ".json")
    arguments = binding.bind(loaded, (), files.read_inputs(loaded, inputs or ()))
    program = binding.elaborate(loaded, chosen, arguments)
    compiled = compilation.compile_program(program, chosen.backend, chosen.options)
    with exiting_on_interrupt(), progress.showing_progress() as show_progress:
        request = dataclasses.replace(request, progress=show_progress)
        report, measurement = profiling.profile(loaded, compiled, arguments, request, seed=seed, check=check)
    try:
        if trace is not None:  # before the check, since a timeline helps to explain a failed one
            files.write_trace(trace, measurement)
        if report.error is not None:
            agreement.require_agreement(program, report.error, report.remarks)
        if output is not None and report.outputs is not None:
            files.write_outputs(output, report.outputs)
    finally:  # last, so that a reader who closes the pipe does not cost the files; and after a failed check too
        _print(json.dumps(report.to_dict(), indent=2) if as_json else str(report))


@_command
def show(common: flags.Common, after: flags.After = None, code: flags.Code = False, diff: flags.Diff = False) -> None:
    """Print the IR, or the generated code.

    The IR can be edited, saved as .hrir and given to any command.
    """
    if code and (after is not None or diff):
        flag = "--diff" if diff else "--after"
        raise typer.BadParameter(f"the code comes after every pass; drop {flag} or --code", param_hint=flag)
    from . import function, loading

    options = common.options()
    lowered = function.jit(loading.load(common.file, common.entry), **options).lower()
    _print(lowered.code() if code else lowered.diff(after) if diff else lowered.ir(after))


@_command
def explain(common: flags.Common) -> None:
    """Say why each kernel is as it is, and what bounds it."""
    from . import function, loading

    options = common.options()
    _print(function.jit(loading.load(common.file, common.entry), **options).lower().explain())
