"""The Helm chart, and the values that it is tried with."""

import json
import subprocess

from tests.components import installed
from tests.processes import ROOT

CHART = ROOT / "deploy/helm/toolwave"
IMAGE = {"image": {"repository": "localhost/toolwave", "tag": "dev", "pullPolicy": "Never"}}
LEAST = IMAGE | {"tls": {"plaintext": True}}

_PROXY = {"upstream": "http://model.models:8080"}
_SCALED = {"autoscaling": {"enabled": True}}
_AGENTS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "agents"}}}
VARIANTS = {
    "least": LEAST,
    "tls": IMAGE | {"tls": {"secretName": "certificate"}, "proxy": _PROXY},
    "own secrets": IMAGE
    | {
        "tls": {"secretName": "certificate", "mutual": True},
        "auth": {"existingSecret": "tokens"},
        "valkey": {"passwordSecret": "password"},
    },
    "external valkey": LEAST | {"valkey": {"externalSecret": "valkey"}},
    "autoscaling": LEAST | {"dispatcher": _SCALED, "budget": _SCALED, "proxy": _PROXY | _SCALED},
    "strict policy": LEAST
    | {"networkPolicy": {"clients": [_AGENTS], "scrapers": [], "egress": [{"to": [_AGENTS]}]}},
    "no policy": LEAST | {"networkPolicy": {"enabled": False}, "metrics": {"enabled": False}},
    "placement": LEAST
    | {
        "image": IMAGE["image"] | {"pullSecrets": ["registry"]},
        "nodeSelector": {"pool": "agents"},
        "tolerations": [{"key": "agents", "operator": "Exists"}],
        "valkey": {"storage": {"className": "fast"}},
    },
}


def helm(*arguments, values, check=True) -> subprocess.CompletedProcess:
    command = [installed("cluster/lint/bin/helm"), *arguments, CHART, "--values", "-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
