"""Follows every page and runs every notebook, from a wheel and outside the checkout.

`make manual` names this file. Its name keeps it from a plain `pytest`, since it needs the extra `manual`.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from pages import NOTEBOOKS, PAGES, ROOT, name_of

WHERE = "import headrace; print(headrace.__path__[0])"
NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
LONGEST_SECONDS = 1200  # ends a block that never would


class Installation:
    """A virtual environment with the wheel. It finds the dependencies in the one that runs the tests."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        # Python does not follow the .pth files of a folder that is added so, and hence misses the editable checkout.
        (self.packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")
        pip = folder / "bin/pip"
        pip.write_text('#!/bin/sh\nexec python -m pip "$@"\n', encoding="utf-8")
        pip.chmod(0o755)

    def run(self, *words, cwd):
        """As in the activated environment of a user who has set none of our tests' variables."""
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")
        }
        ours = {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "HEADRACE_CACHE_DIR": str(self.folder / "cache")}
        done = subprocess.run(
            words, cwd=cwd, env=inherited | ours, capture_output=True, text=True, timeout=LONGEST_SECONDS
        )
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        return done.stdout


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    assert not folder.is_relative_to(ROOT)
    source = shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)  # an old build could hide a missing file
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source], check=True)
    shutil.rmtree(source)
    installation = Installation(folder / "venv")
    installation.run("pip", "install", "--no-deps", "--ignore-installed", *folder.glob("*.whl"), cwd=folder)
    return installation


def test_the_package_and_the_command_are_the_wheels(installed, tmp_path):
    assert installed.run("python", "-c", WHERE, cwd=tmp_path) == f"{installed.packages / 'headrace'}\n"
    assert installed.run("bash", "-c", "type -P headrace", cwd=tmp_path) == f"{installed.folder / 'bin/headrace'}\n"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page(page, installed, tmp_path):
    if page.name == "lesson.md":
        installed.run("python", "-m", "headrace.lessons", "start", page.parent.name, ".", cwd=tmp_path)
        page = tmp_path / "lesson.md"
    else:
        shutil.copytree(installed.packages / "headrace/examples", tmp_path / "examples")
    said = installed.run("python", Path(__file__).with_name("follow.py"), page, cwd=tmp_path)
    assert f"followed with {installed.packages / 'headrace'}\n" in said


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_a_notebook(path, installed, tmp_path):
    notebook = json.loads((installed.packages / "headrace" / name_of(path)).read_text(encoding="utf-8"))
    notebook["cells"].append(
        {**next(cell for cell in notebook["cells"] if "outputs" in cell), "id": "where", "source": WHERE}
    )
    copy = tmp_path / path.name
    copy.write_text(json.dumps(notebook), encoding="utf-8")
    installed.run("python", "-c", "from nbclient.cli import main; main()", "--inplace", copy, cwd=tmp_path)
    cells = json.loads(copy.read_text(encoding="utf-8"))["cells"]
    *outputs, where = (output for cell in cells for output in cell.get("outputs", ()))
    assert where["text"] == [f"{installed.packages / 'headrace'}\n"]
    assert {"text/html", "image/svg+xml"} & {kind for output in outputs for kind in output.get("data", ())}
    assert [output for output in outputs if output["output_type"] == "error"] == []  # a display's does not stop the run
