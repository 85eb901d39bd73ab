"""One running launcher, and the dispatcher's half of the protocol in its `control.rs`.

This watches plain descriptors instead of using the event loop's subprocesses. Those wait for
the output pipe to close, and fork under uvloop, which is unsafe beside gRPC.
`subprocess.Popen` uses vfork.
"""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple, cast

LAUNCHER = Path(__file__).parent.parent / "bin" / "toolwave-launcher"

_READ_BYTES = 2**16
"""One read for each turn of the event loop, so that endless output starves nothing."""
_FULL_PIPE_BYTES = 2**20
_LINGER_S = 0.05
"""How long output may trail the shell's exit, as that of `> >(tee log)` does."""
_STOP_LIMIT_S = 5.0
_REAP_INTERVAL_S = 0.001

Kind = Literal["exited", "killed", "unconfinable", "unstarted", "failed"]


class Ending(NamedTuple):
    """The launcher's first report: how the shell ended, or why it never ran."""

    kind: Kind
    detail: str


class Launch:
    """Callbacks on the event loop do the cleaning up, so no cancellation can cut it short."""

    def __init__(
        self,
        command: bytes,
        *,
        stdin: bytes | None,
        options: Sequence[str],
        workdir: Path,
        environment: Mapping[str, str],
        on_output: Callable[[bytes], None],
    ) -> None:
        """Start the command, or raise `OSError` and leave nothing behind."""
        with ExitStack() as theirs, ExitStack() as ours:
            self._control, control = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(control)
            self._output, output = os.pipe()
            ours.callback(os.close, self._output)
            theirs.callback(os.close, output)
            passed = {
                "control": control.fileno(),
                "script": _unnamed_file(command, theirs).fileno(),
                "output": self._output,
            }
            self._process = subprocess.Popen(
                [LAUNCHER, *(f"--{name}={fd}" for name, fd in passed.items()), *options],
                stdin=subprocess.DEVNULL if stdin is None else _unnamed_file(stdin, theirs),
                stdout=output,
                stderr=output,
                pass_fds=tuple(passed.values()),
                cwd=workdir,
                env=environment,
                start_new_session=True,
            )
            ours.pop_all()

        self._on_output = on_output
        self._reports = b""
        self._loop = asyncio.get_running_loop()
        self._ending: asyncio.Future[Ending] = self._loop.create_future()
        self._output_closed: asyncio.Future[OSError | None] = self._loop.create_future()
        self._stop_timer: asyncio.TimerHandle | None = None
        self.gone: asyncio.Future[None] = self._loop.create_future()
        """Done when the launcher and all the command's processes have ended. Never cancel it."""
        os.set_blocking(self._output, False)
        self._control.setblocking(False)
        self._loop.add_reader(self._output, self._read_output)
        self._loop.add_reader(self._control.fileno(), self._read_reports)

    async def wait(self) -> Ending:
        """Wait for the shell, but not for what it leaves running. Cancelling stops them all.

        Raises the `OSError` of `on_output`, if there is one, after stopping the command.
        """
        try:
            await asyncio.wait([self._ending])
            if not self._output_closed.done():
                await asyncio.wait([self._output_closed], timeout=_LINGER_S)
        except asyncio.CancelledError:
            self.stop()
            await asyncio.wait([self.gone])
            raise
        finally:
            self._read_output(_FULL_PIPE_BYTES)
            self._close_output()
        if error := self._output_closed.result():
            await asyncio.wait([self.gone])
            raise error
        return self._ending.result()

    def stop(self) -> None:
        """Have the launcher end every process of the command."""
        if self._stop_timer or self._control.fileno() < 0:
            return
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self._signal_launcher(signal.SIGCONT)
        # A process that can't be killed must not hold up its batch for good.
        self._stop_timer = self._loop.call_later(
            _STOP_LIMIT_S, self._signal_launcher, signal.SIGKILL
        )

    def _signal_launcher(self, number: signal.Signals) -> None:
        # `Popen.send_signal` may reap it, and its id has to stay reserved for `_kill_session`.
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, number)

    def _read_output(self, size: int = _READ_BYTES) -> None:
        if self._output_closed.done():
            return
        try:
            if data := os.read(self._output, size):
                self._on_output(data)
            else:
                self._close_output()
        except BlockingIOError:
            pass
        except OSError as error:
            self._close_output(error)
            self.stop()

    def _close_output(self, error: OSError | None = None) -> None:
        if self._output_closed.done():
            return
        self._loop.remove_reader(self._output)
        os.close(self._output)
        self._output_closed.set_result(error)
        with suppress(OSError):  # The launcher has already gone, or is stopping.
            self._control.send(b"d", getattr(socket, "MSG_NOSIGNAL", 0))

    def _read_reports(self) -> None:
        closed = True
        try:
            # A launcher that leaves a byte unread resets the socket as it exits. uvloop then
            # calls back only once, so this has to read all the way to the end.
            while data := self._control.recv(_READ_BYTES):
                self._reports += data
        except BlockingIOError:
            closed = False
        except ConnectionError:
            pass
        first, newline, _ = self._reports.decode(errors="replace").partition("\n")
        if not self._ending.done() and (newline or closed):
            kind, _, detail = (first if newline else "failed it ended early").partition(" ")
            self._ending.set_result(Ending(cast(Kind, kind), detail))
        if not closed:
            return
        self._loop.remove_reader(self._control.fileno())
        self._control.close()
        if self._stop_timer:
            self._stop_timer.cancel()
        if not self._reports.endswith(b"\nempty\n"):
            _kill_session(self._process.pid)
        self._reap()

    def _reap(self) -> None:
        # The socket closes a moment before its process can be collected.
        if self._process.poll() is None:
            self._loop.call_later(_REAP_INTERVAL_S, self._reap)
        else:
            self.gone.set_result(None)


def _unnamed_file(content: bytes, owner: ExitStack) -> IO[bytes]:
    """Unlike a pipe, a file needs no feeding, however long it is and whether or not it is read."""
    file = owner.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _kill_session(leader: int) -> None:
    """End what can still be found of the processes of a launcher that was killed."""
    with suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == leader:
                    os.killpg(os.getpgid(pid), signal.SIGKILL)
