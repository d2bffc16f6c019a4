"""Ctrl-C, while a program runs."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from headrace.driver.cli import main

ENDLESS = """
def endless(x: f32 = 1.0) -> f32:
    while x > 0:
        x += 1
    return x
"""

# The command, made to say when XLA has compiled the loop, which it then runs.
ANNOUNCING = """
import signal
import jax
from headrace.driver.cli import main

def announce(lowered, compile=jax.stages.Lowered.compile):
    compiled = compile(lowered)
    print("running", flush=True)
    return compiled

jax.stages.Lowered.compile = announce
jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that every version of JAX holds the main thread
signal.signal(signal.SIGINT, signal.default_int_handler)  # tests that run in the background inherit it ignored
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGINT")
def test_an_endless_loop_on_xla_stops_and_keeps_the_old_output(tmp_path):
    program, output = tmp_path / "endless.hr", tmp_path / "old.npz"
    program.write_text(ENDLESS)
    output.write_text("old")
    command = [sys.executable, "-c", ANNOUNCING, "run", program, "--output", output]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            # Its processor time, unlike the clock, shows that it is in the loop however busy the machine is.
            announced = process.cpu_times().user
            while process.poll() is None and process.cpu_times().user < announced + 0.2:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            printed = process.communicate(timeout=60)
        finally:
            if process.poll() is None:
                process.kill()
    assert (process.returncode, printed) == (130, (b"", b""))
    assert output.read_text() == "old" and set(tmp_path.iterdir()) == {program, output}


def test_a_command_leaves_the_handling_of_signals_as_it_was(monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr("sys.argv", ["headrace", "run", "pythagoras", "--backend", "numpy"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code
    assert signal.getsignal(signal.SIGINT) is handler and signal.set_wakeup_fd(-1) == -1
