"""What the chart refuses. What it accepts is tried on a cluster, in `on_node.py`."""

import pytest

from tests.cluster.chart import IMAGE, LEAST, VARIANTS, helm

pytestmark = pytest.mark.components


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_passes_helm_lint(variant):
    helm("lint", "--strict", values=VARIANTS[variant])


def test_a_bare_install_says_all_that_it_needs():
    said = helm("template", values={}, check=False).stderr
    for option in ("image.repository=", "tls.secretName=", "tls.plaintext=true"):
        assert f"--set {option}" in said


@pytest.mark.parametrize(
    ("values", "words_said"),
    [
        ({"dispatcher": {"replicas": 0}}, "/dispatcher/replicas"),
        ({"dispatcher": {"replica": 3}}, "'replica' not allowed"),
        ({"budget": {"drainTimeoutMs": "1m"}}, "/budget/drainTimeoutMs"),
        ({"proxy": {"upstream": "model:8080"}}, "/proxy/upstream"),
        ({"valkey": {"maxmemory": "1Gi"}}, "/valkey/maxmemory"),
        ({"tracing": {"protocol": "thrift"}}, "/tracing/protocol"),
        ({"tls": {"plaintext": "false"}}, "/tls/plaintext"),
        ({"tls": {"plaintext": True, "secretName": "certificate"}}, "Choose one"),
        ({"tls": {"plaintext": True, "mutual": True}}, "tls.mutual needs TLS"),
        ({"image": IMAGE["image"] | {"tag": 1.1}}, "/image/tag"),
        ({"settings": {"drain_timeout_ms": 1}}, "sets drain_timeout_ms itself"),
        ({"budget": {"autoscaling": {"enabled": True, "minReplicas": 11}}}, "above maxReplicas"),
    ],
)
def test_a_bad_value_is_refused(values, words_said):
    done = helm("template", values=LEAST | values, check=False)
    assert done.returncode
    assert words_said in done.stderr
