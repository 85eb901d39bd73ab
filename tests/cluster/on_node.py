"""The chart on a real cluster. `test_cluster.py` runs this file on the node."""

import asyncio
import json
import re
import time

import aiohttp
import pytest
import trustme
from aiohttp import web

from tests.budget.backend import Backend
from tests.budget.test_service import dump, shown, teach
from tests.cluster.chart import LEAST, VARIANTS, helm
from tests.cluster.load import Load
from tests.cluster.release import NODE, Release, create, get, run
from tests.components import free_ports, installed
from tests.components.jaeger import Jaeger
from tests.dispatcher.turns import bash, steps
from tests.processes import wait_for
from toolwave.client import Budget, Dispatcher

pytestmark = [pytest.mark.components, pytest.mark.timeout(400)]

[MODEL_PORT] = free_ports(1)
# The odds that chance leaves one of three replicas without a stream are 1 in 3 million.
AGENTS = 40
# The node may have only two cores to promise.
SMALL = {"resources": {"requests": {"cpu": "50m"}}}


class Model(Backend):
    async def __aenter__(self):
        await super().__aenter__()
        await web.TCPSite(self._runner, NODE, MODEL_PORT).start()
        return self


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with Jaeger(tmp_path_factory.mktemp("jaeger"), NODE) as running:
        yield running


@pytest.fixture(scope="module")
def installed_release(jaeger, tmp_path_factory):
    for image in ("toolwave", "valkey"):
        run("ctr", "images", "import", installed(f"cluster/images/{image}.tar"))
    levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    run("kubectl", "label", "namespace/default", *levels)
    here = {"key": "kubernetes.io/hostname", "operator": "Exists"}
    disk = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(tmp_path_factory.mktemp("disk"))},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    create("PersistentVolume", "disk", spec=disk)
    tools = {"workspace": {"emptyDir": {}}, "settings": {"allow": ["shell"]}}
    release = Release(LEAST)
    release.apply(
        settings={"max_turn_prefill_ms": 1000},
        dispatcher=SMALL | tools,
        budget=SMALL | {"replicas": 1},
        proxy=SMALL | {"replicas": 1, "upstream": f"http://{NODE}:{MODEL_PORT}"},
        valkey={"image": "localhost/valkey:dev"},
        tracing={"endpoint": jaeger.otlp_endpoint},
    )
    return release


@pytest.fixture
def release(installed_release, monkeypatch):
    """With the clients' variables set as the chart's notes say."""
    for name, value in re.findall(r"^  (TOOLWAVE_\w+)=(.*)", installed_release.notes, re.M):
        monkeypatch.setenv(name, run("sh", "-c", f"printf %s {value}"))
    return installed_release


async def test_the_first_batch_of_the_notes_runs(release):
    commands = re.search(r"^kubectl.*^END$", release.notes, re.M | re.S)[0]
    assert "Hello, cluster!" in run("sh", "-ec", commands)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_accepts_other_values(release, variant):
    manifests = helm("template", "other", values=VARIANTS[variant]).stdout
    options = ["--dry-run=server", "--warnings-as-errors", "--output=name", "--filename=-"]
    names = run("kubectl", "apply", *options, stdin=manifests)
    assert ("statefulset" in names) == (variant != "external valkey")
    assert ("secret/" in names) == (variant != "own secrets")
    assert ("networkpolicy" in names) == (variant != "no policy")
    assert names.count("horizontalpodautoscaler") == 3 * (variant == "autoscaling")


async def test_a_model_request_and_a_batch_make_one_trace(release, jaeger):
    trace_id = "ab" * 16
    parent = f"00-{trace_id}-{'cd' * 8}-01"
    url = f"http://{release.address('proxy')}/v1/chat/completions"
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    headers = {"traceparent": parent, "X-Toolwave-Session": "traced"}
    async with Model(), aiohttp.ClientSession(headers=headers) as http:
        assert (await http.post(url, json=body)).status == 401
        token = {"X-Toolwave-Token": release.secrets()["client-token"]}
        reply = await (await http.post(url, json=body, headers=token)).json()
    assert reply["choices"][0]["message"]["content"] == "ok"
    async with Dispatcher(release.address("dispatcher")) as d:
        assert (await d.run_batch(steps=steps(bash("echo hi")), traceparent=parent)).ok

    def names():
        return {span["operationName"] for span in jaeger.trace(trace_id)["spans"]}

    wait_for(lambda: names() >= {"chat m", "batch run_tools", "execute_tool bash"})
    logs = run("kubectl", "logs", "--tail=-1", "-l", "app.kubernetes.io/component=dispatcher")
    assert trace_id in [json.loads(line).get("trace_id") for line in logs.splitlines()]
    async with Budget(release.address("budget")) as budget:
        assert (await budget.report("traced")).sessions[0].turns


async def test_the_shell_reads_no_secret(release):
    looks = [bash("cat /run/toolwave/auth/tokens"), bash("cat /proc/1/environ"), bash("env")]
    async with Dispatcher(release.address("dispatcher")) as d:
        tokens, server, own = (await d.run_batch(steps=steps(*looks))).calls
    assert "Permission denied" in tokens.text
    assert "Permission denied" in server.text
    assert own.status == "ok"
    assert not any(secret in own.text for secret in release.secrets().values())


async def test_valkey_has_a_password_and_keeps_request_ids_over_a_restart(release):
    valkey = ["kubectl", "exec", "toolwave-valkey-0", "--"]
    assert "NOAUTH" in run(*valkey, "env", "-u", "VALKEYCLI_AUTH", "valkey-cli", "ping")
    assert "noeviction" in run(*valkey, "valkey-cli", "config", "get", "maxmemory-policy")

    async def answer():
        async with Dispatcher(release.address("dispatcher")) as d:
            done = await d.run_batch(steps=steps(bash("date +%s%N")), request_id="once")
        assert done.ok
        return done.calls[0].text

    first = await answer()
    run("kubectl", "delete", "pod/toolwave-valkey-0")
    run("kubectl", "rollout", "status", "statefulset/toolwave-valkey")
    dispatcher = ["kubectl", "exec", "deployment/toolwave-dispatcher", "--"]
    # The Service learns of the new pod a moment after it is ready.
    run(*dispatcher, "bash", "-c", "until : < /dev/tcp/toolwave-valkey/6379; do sleep 0.2; done")
    assert await answer() == first


async def test_an_upgrade_under_load_loses_nothing_and_repeats_nothing(release):
    load, secrets, old = Load(), release.secrets(), set(release.pods("dispatcher"))

    def left():
        return old & set(release.pods("dispatcher"))

    def settled():
        streams = release.streams()
        return sum(streams.values()) == AGENTS and streams

    async with load.running(release.address("dispatcher"), AGENTS):
        before = await asyncio.to_thread(wait_for, settled)
        began_s = time.monotonic()
        await asyncio.to_thread(release.apply, podAnnotations={"restarted": "yes"})
        # Every agent moves, although one batch still keeps its old pod from stopping.
        after = await asyncio.to_thread(wait_for, settled, 60)
        assert left()
        load.let_go.set()
        await asyncio.to_thread(wait_for, lambda: not left(), 60)
    print(f"{len(load.sent)} batches in {time.monotonic() - began_s:.0f} s; {before} -> {after}")
    assert load.failures == []
    assert load.runs == {call: 1 for batch in load.sent for call in load.calls_of(batch)}
    assert len(before) == len(after) == 3
    assert all(before.values())
    # The last new pod may get none, until max_stream_age_ms moves them.
    assert sum(map(bool, after.values())) >= 2
    assert not old & set(after)
    assert release.secrets() == secrets
    for pod in get("pods")["items"]:
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


async def test_with_mutual_tls_the_dispatcher_asks_the_budget_service_for_its_caller(
    release, monkeypatch, tmp_path
):
    dispatcher, budget = release.address("dispatcher"), release.address("budget")
    authority = trustme.CA()
    hosts = [address.partition(":")[0] for address in (dispatcher, budget)]
    server = authority.issue_cert("toolwave-budget.default.svc", *hosts)
    files = {
        "ca.crt": authority.cert_pem,
        "tls.crt": server.cert_chain_pems[0],
        "tls.key": server.private_key_pem,
    }
    create("Secret", "certificate", stringData={n: f.bytes().decode() for n, f in files.items()})
    old = {name for service in ("dispatcher", "budget") for name in release.pods(service)}
    tls = {"secretName": "certificate", "mutual": True}
    release.apply(tls=tls, dispatcher=SMALL | {"replicas": 1})
    run("kubectl", "wait", "--for=delete", "--timeout=60s", *(f"pod/{name}" for name in old))

    client = authority.issue_cert("agent", common_name="agent")
    files = {
        "TLS_CA": authority.cert_pem,
        "CLIENT_CERT": client.cert_chain_pems[0],
        "CLIENT_KEY": client.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
        monkeypatch.setenv(f"TOOLWAVE_{name}", str(tmp_path / name))
    monkeypatch.delenv("TOOLWAVE_PLAINTEXT")
    monkeypatch.delenv("TOOLWAVE_TOKEN")
    await teach(budget)
    # A batch does not wait long for its allowance, so the first may go unclipped.
    async with Dispatcher(dispatcher, tools=[dump]) as d, asyncio.timeout(30):
        while await shown(d, "s") > 5000:
            await asyncio.sleep(0.1)
