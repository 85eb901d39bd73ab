"""Each way to install gives a toolwave that runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT

pytestmark = [pytest.mark.components, pytest.mark.timeout(900)]
UV = Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_examples_run_from_an_install(tmp_path, source):
    env = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target")}
    programs = tmp_path / "venv/bin"

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=env, check=True)

    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run(UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        run(UV, "pip", "install", "--quiet", "-p", programs / "python", *tmp_path.glob("*.whl"))
    else:
        run(programs / "pip", "install", "--quiet", "--no-compile", f"git+file://{ROOT}")
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env["PATH"] = f"{programs}:{os.defpath}"
    run(examples / "demo.sh")
    run(programs / "python", examples / "turn.py")
    where = "import toolwave.local.server as m; print(m.__file__)"
    found = subprocess.check_output([programs / "python", "-c", where], cwd=tmp_path, text=True)
    assert found.startswith(str(tmp_path))
