"""The outside programs that scripts/install-components.sh installs, as real processes."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tests.processes import ROOT, wait_for

HOST = "127.0.0.1"

# A developer's HTTP_PROXY could not reach this machine's loopback.
open_url = build_opener(ProxyHandler({})).open


def installed(name: str) -> Path:
    path = ROOT / ".components" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; run scripts/install-components.sh")
    return path


def free_ports(count: int, kind=socket.SOCK_STREAM) -> list[int]:
    # All are held until the last is chosen, or the kernel could offer one twice.
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(type=kind)) for _ in range(count)]
        for each in sockets:
            each.bind((HOST, 0))
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running(command: list, *, log: Path, health_url: str, env=None) -> Iterator[None]:
    def ready():
        assert process.poll() is None, f"it exited with status {process.returncode}"
        try:
            open_url(health_url, timeout=5).close()
        except OSError:
            return False
        return True

    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
        )
    try:
        try:
            wait_for(ready, patience_s=90)
        except AssertionError as error:
            said = log.read_text(errors="replace")
            raise RuntimeError(f"{command[0]} did not get ready: {error}\n{said}") from None
        yield
    finally:
        process.kill()
        process.wait()
