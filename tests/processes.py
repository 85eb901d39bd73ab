"""The `toolwave` command, as a real process."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLWAVE = str(Path(sys.executable).with_name("toolwave"))


def toolwave(*arguments, **options) -> subprocess.CompletedProcess:
    options = {"capture_output": True, "text": True, "timeout": 100} | options
    return subprocess.run([TOOLWAVE, *map(str, arguments)], **options)


def refusal(done: subprocess.CompletedProcess) -> str:
    assert done.returncode == 2, done
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    return done.stderr


def wait_for(condition, patience_s=30):
    deadline = time.monotonic() + patience_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, folder: Path, *arguments, listen="127.0.0.1:0", env=None):
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self.process = subprocess.Popen(
                [TOOLWAVE, *map(str, arguments), "--listen", listen],
                stderr=log,
                env=os.environ | (env or {}),
            )

    @property
    def log(self) -> str:
        return self._log.read_text()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        def listening():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on (\S+)", self.log)

        try:
            self.address = wait_for(listening)[1]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
