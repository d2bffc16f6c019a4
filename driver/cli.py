"""The `headrace` command. Each command imports the compiler for itself, so that `--help` need not wait for it."""

import inspect
import io
import json
import sys
from collections.abc import Callable
from typing import Any

import typer

from ..ir.errors import Error
from . import flags
from .terminal import printable

_FAILED = 1
_INTERRUPTED = 130  # what a shell reports for a process that SIGINT ended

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
    """Registers a command whose first parameter is a `Request`, and prints its errors without a traceback.

    Typer reads flags from a signature, so it is shown one with the fields of `Request` in that parameter's place.
    """
    shared = inspect.signature(flags.Request).parameters
    own = list(inspect.signature(body).parameters.values())[1:]

    def command(**values: Any) -> None:
        request = flags.Request(**{name: values.pop(name) for name in shared})
        try:
            body(request, **values)
        except Error as error:
            _print(str(error), to_stderr=True)
            raise typer.Exit(_FAILED) from None
        except MemoryError:
            _print("error: out of memory", to_stderr=True)
            raise typer.Exit(_FAILED) from None
        except KeyboardInterrupt:
            raise typer.Exit(_INTERRUPTED) from None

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
    request: flags.Request, inputs: flags.Inputs = None, seed: flags.Seed = 0, as_json: flags.Json = False
) -> None:
    """Run unfused, fused and metapipelined, side by side."""
    from . import comparison, files, loading

    options = request.options()
    loaded = loading.load(request.file, request.entry)
    reports = comparison.compare(loaded, inputs=files.read_inputs(loaded, inputs or ()), seed=seed, **options)
    _print(json.dumps([report.to_dict() for report in reports], indent=2) if as_json else str(reports))
    if not all(report.outputs for report in reports):
        raise typer.Exit(_FAILED)


@_command
def run(
    request: flags.Request,
    inputs: flags.Inputs = None,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    output: flags.Output = None,
    check: flags.Check = False,
) -> None:
    """Run a program and print its report."""
    from . import agreement, binding, compilation, files, loading, profiling, settings

    chosen = settings.read_settings(request.options())
    loaded = loading.load(request.file, request.entry)
    if output is not None:
        files.require_writable(output)
    arguments = binding.bind(loaded, (), files.read_inputs(loaded, inputs or ()))
    program = binding.elaborate(loaded, chosen, arguments)
    compiled = compilation.compile_program(program, chosen.backend, chosen.options)
    report = profiling.profile(loaded, compiled, arguments, seed=seed, check=check)
    try:
        if report.error is not None:
            agreement.require_agreement(program, report.error)
        if output is not None:
            files.write_outputs(output, report.outputs)
    finally:  # last, so that a reader who closes the pipe does not cost the file; and after a failed check too
        _print(json.dumps(report.to_dict(), indent=2) if as_json else str(report))


@_command
def show(request: flags.Request, after: flags.After = None, code: flags.Code = False) -> None:
    """Print the IR, or the generated code.

    The IR can be edited, saved as .hrir and given to any command.
    """
    if code and after is not None:
        raise typer.BadParameter("the code comes after every pass; drop --after or --code", param_hint="--after")
    from . import function, loading

    options = request.options()
    lowered = function.jit(loading.load(request.file, request.entry), **options).lower()
    _print(lowered.code() if code else lowered.ir(after))
