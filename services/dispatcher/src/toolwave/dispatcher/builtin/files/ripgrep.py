"""Runs ripgrep and yields what it prints."""

import os
import select
import subprocess
from collections.abc import Generator, Sequence
from pathlib import Path

from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.tool import ToolFailure

PATTERN_BYTES = 16_000
"""An error quotes its pattern twice, and must fit in a pipe that is read only at the end."""

RIPGREP = Path(__file__).parent.parent / "bin/rg"
_ALWAYS = ("--no-config", "--no-ignore-global", "--no-messages", "--hidden", "--null")
_POLL_MS = 20
_ERROR_STATUS = 2


class Ripgrep:
    """Runs the searches of one call."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop
        self.missed_files = False
        """Whether a file or folder could not be read."""

    def records(
        self,
        arguments: Sequence[str],
        separator: bytes,
        *,
        cwd: str | None = None,
        stdin: int = subprocess.DEVNULL,
    ) -> Generator[bytes]:
        """The output, split at `separator`. Closing the generator ends the process."""
        if not RIPGREP.exists():
            raise ToolFailure(f"ripgrep is missing from {RIPGREP}; reinstall toolwave")
        with subprocess.Popen(
            [RIPGREP, *_ALWAYS, *arguments],
            cwd=cwd,
            env={},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as process:
            assert process.stdout
            assert process.stderr
            try:
                yield from self._split(process.stdout.fileno(), separator)
                complaint = process.stderr.read().decode(errors="replace")
                status = process.wait()
            finally:
                process.kill()
        if status < 0:
            raise ToolFailure(f"the search was killed by signal {-status}; try a narrower path")
        if status == _ERROR_STATUS and complaint:
            # Later paragraphs advise flags that a model has no way to pass.
            cause = complaint.removeprefix("rg: ").partition("\n\n")[0].strip()
            raise ToolFailure(
                f"{cause}\nCorrect the pattern: a backslash makes a special character literal, "
                "and a regex has no look-around, back-references or line breaks."
            )
        self.missed_files |= status == _ERROR_STATUS

    def _split(self, pipe: int, separator: bytes) -> Generator[bytes]:
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        unended = b""
        while True:
            self.stop.check()
            if not poller.poll(_POLL_MS):
                continue
            if not (chunk := os.read(pipe, 2**16)):
                return
            *records, unended = (unended + chunk).split(separator)
            yield from records
