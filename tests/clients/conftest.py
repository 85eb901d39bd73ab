import pytest

from tests.processes import Server

TOKEN = "for-these-tests"


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    env = {"TOOLWAVE_TOKEN": TOKEN, "TOOLWAVE_STATE_DIR": str(home), "XDG_CONFIG_HOME": str(home)}
    with Server(home, "serve", env=env) as server:
        yield server


@pytest.fixture
def shared_server(running_server, monkeypatch):
    monkeypatch.setenv("TOOLWAVE_TOKEN", TOKEN)
    return running_server
