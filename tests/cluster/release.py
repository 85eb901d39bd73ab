"""A release of the chart, as seen from the cluster's node."""

import base64
import json
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.chart import helm
from tests.components import open_url

NODE = "10.244.0.1"
"""Where pods reach the tests; see scripts/local-cluster.sh."""


def run(*command, stdin=None) -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def get(*what) -> dict:
    return json.loads(run("kubectl", "get", *what, "-o", "json"))


def create(kind, name, **fields):
    made = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} | fields
    run("kubectl", "create", "-f", "-", stdin=json.dumps(made))


class Release:
    def __init__(self, values: dict):
        self._values, self.notes = values, ""

    def apply(self, **changes):
        """Installs or upgrades, and waits for the new pods."""
        self._values = self._values | changes
        options = ["--install", "--wait", "--timeout=200s"]
        done = helm("upgrade", *options, "toolwave", values=self._values, check=False)
        assert done.returncode == 0, done.stderr + run("kubectl", "describe", "pods")
        self.notes = done.stdout.partition("NOTES:")[2]

    def secrets(self) -> dict[str, str]:
        data = get("secret/toolwave-tokens")["data"] | get("secret/toolwave-valkey")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def address(self, service) -> str:
        spec = get(f"service/toolwave-{service}")["spec"]
        return f"{spec['clusterIP']}:{spec['ports'][0]['port']}"

    def pods(self, service) -> dict[str, dict]:
        found = get("pods", "-l", f"app.kubernetes.io/component={service}")["items"]
        return {pod["metadata"]["name"]: pod for pod in found}

    def streams(self) -> dict[str, float]:
        """For each dispatcher that is not stopping, as Prometheus would find it."""
        return {
            name: sum(
                sample.value
                for family in scrape(pod)
                for sample in family.samples
                if sample.name == "toolwave_open_streams"
            )
            for name, pod in self.pods("dispatcher").items()
            if "deletionTimestamp" not in pod["metadata"]
        }


def scrape(pod) -> list:
    port = pod["metadata"]["annotations"]["prometheus.io/port"]
    with open_url(f"http://{pod['status']['podIP']}:{port}/metrics", timeout=30) as reply:
        return list(text_string_to_metric_families(reply.read().decode()))
