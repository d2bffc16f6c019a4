"""Runs the `headrace` command in this process, as its console script does."""

import contextlib
import io
import shlex
from unittest import mock

from headrace.driver.cli import main


def headrace(command, file, flags="", *more, status=0):
    """What it prints: on standard output, or on standard error if it is to fail. Paths go in `more`."""
    arguments = ["headrace", command, str(file), *shlex.split(flags), *map(str, more)]
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with mock.patch("sys.argv", arguments), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main()
        except SystemExit as stopped:
            code = stopped.code
    printed, errors = (each.buffer.getvalue().decode() for each in (out, err))
    assert (code or 0) == status, printed + errors
    return errors if status else printed
