"""Server addresses, and where the default token lies."""

import ipaddress
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import platformdirs

from toolwave.wire.errors import Reason, ToolwaveError

DEFAULT_ADDRESS = "127.0.0.1:7471"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and parts.port is not None and not (parts.path or parts.username):
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise ToolwaveError(
            Reason.INVALID_SETTING,
            f"{text!r} is not an address; write HOST:PORT, such as {DEFAULT_ADDRESS}",
        )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def default_state_dir() -> Path:
    chosen = os.environ.get("TOOLWAVE_STATE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_state_path("toolwave")


def token_file(state_dir: Path) -> Path:
    return state_dir / "token"
