"""Who a caller is, by its token."""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import tempfile
import time
from pathlib import Path

from toolwave.common.settings import Settings
from toolwave.wire.address import token_file
from toolwave.wire.errors import Reason, ToolwaveError

log = logging.getLogger("toolwave")

DEFAULT_PRINCIPAL = "default"
"""The holder of the server's one token, and any caller in the server's own process."""

_LINE = re.compile(r"([\w.@/:-]{1,128})[ \t]+([!-~]{16,})(\s+#.*)?")
_FRESH_S = 0.5


def scoped(principal: str, name: str) -> str:
    """A name that no other principal can form."""
    return f"{len(principal)}:{principal}:{name}"


class Tokens:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.token_file
        self._checked_s = time.monotonic()
        self._broken = False
        if self._path:
            self._text = _read(self._path)
            self._principals = _parsed(self._path, self._text)
        else:
            self._principals = {_digest(_server_token(settings.state_dir)): DEFAULT_PRINCIPAL}

    def principal(self, token: str) -> str | None:
        if self._path and time.monotonic() - self._checked_s > _FRESH_S:
            self._reload(self._path)
        # Looked up by digest, so the time taken says nothing of the real tokens.
        return self._principals.get(_digest(token))

    def _reload(self, path: Path) -> None:
        self._checked_s = time.monotonic()
        try:
            if (text := _read(path)) != self._text:
                self._principals, self._text = _parsed(path, text), text
                log.info("read %d tokens from %s", len(self._principals), path)
            self._broken = False
        except ToolwaveError as error:
            if not self._broken:
                log.warning("the earlier tokens still hold: %s", error)
            self._broken = True


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        problem = f"cannot read the token file {path}: {error.strerror}; check the path"
    except UnicodeDecodeError:
        problem = f"the token file {path} is not UTF-8; save it as UTF-8"
    raise ToolwaveError(Reason.INVALID_SETTING, problem)


def _parsed(path: Path, text: str) -> dict[bytes, str]:
    principals: dict[bytes, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := _LINE.fullmatch(line)):
            fault = "must be a principal's name, a space, and a token of 16 characters or more"
        elif principals.setdefault(_digest(found[2]), found[1]) != found[1]:
            fault = "has another principal's token; give each its own"
        else:
            continue
        raise ToolwaveError(Reason.INVALID_SETTING, f"line {number} of {path} {fault}")
    if not text.strip():  # It may be in the middle of being written.
        raise ToolwaveError(Reason.INVALID_SETTING, f"{path} has no tokens; add PRINCIPAL TOKEN")
    return principals


def _server_token(state_dir: Path) -> str:
    """`TOOLWAVE_TOKEN`, or else the token in the state folder, made on first use."""
    if token := os.environ.get("TOOLWAVE_TOKEN", "").strip():
        return token
    path = token_file(state_dir)
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            # A link appears whole or not at all, so servers that start together agree.
            with tempfile.NamedTemporaryFile("w", dir=state_dir) as draft:
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        token = path.read_text(errors="replace").strip()
        shared = path.stat().st_mode & 0o077
    except OSError as error:
        problem = f"cannot keep a token in {path}: {error.strerror}; set TOOLWAVE_STATE_DIR"
        raise ToolwaveError(Reason.INVALID_SETTING, problem) from None
    if shared or not token:
        fault = "open to other users" if shared else "empty"
        problem = f"the token file {path} is {fault}; delete it, and a new one will be made"
        raise ToolwaveError(Reason.INVALID_SETTING, problem)
    return token
