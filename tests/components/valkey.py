"""A real Valkey, with its log on disk as in the Helm chart."""

import socket
import subprocess
from pathlib import Path

from tests.components import HOST, free_ports, installed
from tests.processes import wait_for


class Valkey:
    def __init__(self, folder: Path):
        self._folder = folder
        [self.port] = free_ports(1)
        self.url = f"valkey://{HOST}:{self.port}"

    def start(self):
        def ready():
            assert self._process.poll() is None
            try:
                with socket.create_connection((HOST, self.port), 5) as connection:
                    connection.sendall(b"DBSIZE\r\n")
                    return connection.recv(1) == b":"
            except OSError:
                return False

        options = {
            "bind": HOST,
            "port": self.port,
            "dir": self._folder,
            "appendonly": "yes",
            "save": "",
        }
        flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
        command = [installed("bin/valkey-server"), *flags]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(ready)
        return self

    def kill(self, *_):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, kill
