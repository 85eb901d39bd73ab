import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.components import HOST, free_ports
from tests.processes import wait_for


class Faulty:
    def __init__(self, folder):
        self._folder, self._processes = folder, []
        self.stdio = {
            "command": sys.executable,
            "args": [str(Path(__file__).with_name("faulty.py")), str(folder)],
        }
        [self._port] = free_ports(1)

    def listen(self):
        def up():
            with socket.socket() as probe:
                return probe.connect_ex((HOST, self._port)) == 0

        self.close()
        command = [sys.executable, *self.stdio["args"], str(self._port)]
        self._processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        wait_for(up)
        return {"type": "http", "url": f"http://{HOST}:{self._port}/mcp"}

    @property
    def notes(self):
        path = self._folder / "notes"
        return path.read_text().split() if path.exists() else []

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()


@pytest.fixture
def faulty(tmp_path):
    server = Faulty(tmp_path)
    yield server
    server.close()


@pytest.fixture
def config(tmp_path):
    def written(**servers):
        path = tmp_path / "mcp.json"
        path.write_text(json.dumps({"mcpServers": servers}))
        return path

    return written
