import contextlib
import os
from pathlib import Path

import pytest

from tests.components.valkey import Valkey
from tests.processes import Server
from toolwave.client import Dispatcher
from toolwave.common.auth import Auth
from toolwave.common.serving import serving
from toolwave.common.settings_sources import load_settings
from toolwave.dispatcher.servicer import DispatcherServicer
from toolwave.local.server import dispatcher_service

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch) -> Path:
    """Keeps every test away from the user's own settings and state."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(("TOOLWAVE_", "OTEL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TOOLWAVE_STATE_DIR", str(home / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    return home / "state"


@pytest.fixture
def folder(tmp_path) -> Path:
    workspace = tmp_path.resolve() / "workspace"
    workspace.mkdir()
    return workspace


@pytest.fixture(params=["in process", "remote"])
async def connect(request, folder):
    """Opens a client on a dispatcher with the built-in tools, with and without a socket."""
    async with contextlib.AsyncExitStack() as stack:

        async def opened(*tools, **chosen) -> Dispatcher:
            chosen = {"workspace": folder, "allow": "write,shell"} | chosen
            if request.param == "in process":
                client = Dispatcher(tools=tools, folder=folder, **chosen)
            else:
                settings = load_settings({"listen": "127.0.0.1:0"} | chosen)
                service = dispatcher_service(settings)
                await service.start()
                auth = Auth(settings)
                servicer = DispatcherServicer(service, auth)
                address = await stack.enter_async_context(serving(settings, auth, [servicer]))
                client = Dispatcher(str(address), tools=tools, folder=folder)
            return await stack.enter_async_context(client)

        yield opened


@pytest.fixture
def start(tmp_path):
    """Starts `toolwave serve` or the like as a process, on a free port."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **more: stack.enter_context(Server(tmp_path, *arguments, **more))


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as running:
        yield running


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.components)])
def each_store(request, monkeypatch):
    """Every server and client of the test then uses this store."""
    if request.param == "valkey":
        monkeypatch.setenv("TOOLWAVE_VALKEY_URL", request.getfixturevalue("valkey").url)
    return request.param
