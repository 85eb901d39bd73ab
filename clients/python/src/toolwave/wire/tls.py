"""How a client secures its connection."""

import os
from pathlib import Path
from typing import NamedTuple

from toolwave.wire.address import Address
from toolwave.wire.errors import Reason, ToolwaveError

File = str | os.PathLike[str]


class Tls(NamedTuple):
    """PEM files. With no `ca`, the public authorities are trusted."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None


def chosen_tls(address: Address, asked: Tls | bool | None) -> Tls | None:
    """A token crosses a network unencrypted only if the user has said so."""
    if isinstance(asked, Tls):
        return asked
    get = os.environ.get
    found = Tls(
        *(get(f"TOOLWAVE_{name}") or None for name in ("TLS_CA", "CLIENT_CERT", "CLIENT_KEY"))
    )
    if asked is None:
        plaintext = get("TOOLWAVE_PLAINTEXT", "").lower() in ("1", "true")
        asked = any(found) or not (address.is_loopback or plaintext)
    return found if asked else None


def read_pem(path: File) -> bytes:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}; check the path"
        raise ToolwaveError(Reason.INVALID_SETTING, problem) from None
    if b"-----BEGIN " not in data:
        problem = f"{path} is not in the PEM format; convert it with openssl"
        raise ToolwaveError(Reason.INVALID_SETTING, problem)
    return data
