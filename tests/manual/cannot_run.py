"""The commands of the manual that CI cannot run as they are written: why, and what it checks instead."""

import os
import re
import socket
import subprocess
import tomllib

from pages import ROOT


def make_knows_the_target(match):
    subprocess.run(["make", "--dry-run", match["target"]], cwd=ROOT, check=True, capture_output=True)


def the_extras_exist(match):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert set(re.findall(r"\w+", match["extras"] or "")) <= set(extras)


def pytest_finds_the_tests(match):
    subprocess.run(f"python -m {match['tests']} --collect-only", shell=True, cwd=ROOT, check=True, capture_output=True)


def two_processes_stand_for_the_hosts(match):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    local = direct | {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen(["python", match["script"], address, "2", number], env=local) for number in "01"]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


CANNOT_RUN = (
    (r"make (?P<target>\w+)", "it works on the checkout, where .ci/run calls make itself", make_knows_the_target),
    (r'pip install -e "?\.(?P<extras>\[.*\])?', "it would put the checkout in the wheel's place", the_extras_exist),
    (r"(?s).*compute-sanitizer .*(?P<tests>pytest .*)", "it needs a GPU", pytest_finds_the_tests),
    (r"python (?P<script>\S+) first-host:", "it needs two hosts", two_processes_stand_for_the_hosts),
)


def checked_instead(command):
    """If the command is on the list, makes its check and gives its reason."""
    for pattern, reason, check in CANNOT_RUN:
        if match := re.match(pattern, command):
            check(match)
            return reason
    return None
