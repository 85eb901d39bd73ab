"""Starts a real Kubernetes, and runs `on_node.py` there, since no traffic can enter it."""

import subprocess
import sys

import pytest

from tests.processes import ROOT

pytestmark = [pytest.mark.components, pytest.mark.timeout(900)]


def test_the_chart_on_a_real_cluster(tmp_path):
    def cluster(verb, *command):
        script = ROOT / "scripts/local-cluster.sh"
        subprocess.run([script, verb, tmp_path / "cluster", *command], cwd=ROOT, check=True)

    try:
        cluster("up")
        options = ["-x", "-rP", "--durations=5", "-m", "components", f"--basetemp={tmp_path}/node"]
        cluster("exec", sys.executable, "-m", "pytest", *options, "tests/cluster/on_node.py")
    finally:
        cluster("down")
