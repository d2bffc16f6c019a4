"""`python -m headrace.conformance NAME`."""

from ..driver.interrupts import exit_on_interrupt

if __name__ == "__main__":
    exit_on_interrupt()  # before the other imports, which take a while

from typing import Annotated

import typer

from ..driver.cli.streams import guarded_streams
from ..driver.output.terminal import printable
from ..ir.errors import Error
from .checks import CASES, command_for, failures

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def main(backend: Annotated[str, typer.Argument(metavar="NAME", help="An installed back end.")]) -> None:
    """Test a back end against the meaning of some small programs. The exit status is 0 if it passes."""
    passed = 0
    for case in CASES:
        try:
            found = failures(backend, case)
        except Error as error:
            typer.echo(printable(str(error), keep="\n"), err=True)
            raise typer.Exit(2) from None
        passed += not found
        lines = [f"FAILED  {case}", *found, f"try: {command_for(backend, case)}"] if found else [f"ok      {case}"]
        typer.echo(printable("\n          ".join(lines), keep="\n"))
    typer.echo(f"{passed} of {len(CASES)} cases passed")
    raise typer.Exit(0 if passed == len(CASES) else 1)


if __name__ == "__main__":
    with guarded_streams():
        app(prog_name="python -m headrace.conformance")
