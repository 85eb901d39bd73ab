"""The `bash` tool: its arguments, and the outcome that it makes of a command's end."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from toolwave.dispatcher.builtin.shell.analysis import Analysis, analyse
from toolwave.dispatcher.builtin.shell.confinement import Confinement
from toolwave.dispatcher.builtin.shell.environment import command_environment
from toolwave.dispatcher.builtin.shell.launch import LAUNCHER, Ending, Launch
from toolwave.dispatcher.builtin.shell.leftovers import Leftovers
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import (
    Arguments,
    BatchScope,
    Effect,
    InvalidCall,
    Outcome,
    Prepared,
    ServerTool,
    ToolFailure,
    ToolSpec,
)

_TAIL_BYTES = 4096

_SPEC = ToolSpec(
    name="bash",
    description=(
        "Run a command in a fresh bash, with no terminal. Returns stdout and stderr together, and"
        " the exit code unless it is 0. Background processes and $TMPDIR last until the end of"
        " this batch of calls."
    ),
    schema={
        "type": "object",
        "properties": {
            "command": {"type": "string", "description": "The command or script."},
            "description": {"type": "string", "description": "What it does, in a few words."},
            "timeoutMs": {
                "type": "integer",
                "minimum": 1,
                "maximum": 86_400_000,
                "description": "Stop it after this many milliseconds.",
            },
            "workdir": {
                "type": "string",
                "description": "A folder in the workspace to run in. Default: the workspace.",
            },
            "stdin": {"type": "string", "description": "Text for its standard input."},
        },
        "required": ["command"],
        "additionalProperties": False,
    },
)


@dataclass(frozen=True, slots=True)
class _Call:
    command: bytes
    workdir: str
    stdin: str | None
    analysis: Analysis


class _Transcript:
    """Fills the spool and remembers its end, since a spool can't be read between writes."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.tail = b""

    def write(self, data: bytes) -> None:
        self.spool.write_bytes(data)
        self.tail = (self.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def add_line(self, line: str) -> None:
        self.spool.write(line if self.tail[-1:] in (b"", b"\n") else f"\n{line}")
        self.tail = line.encode()


class Bash(ServerTool):
    spec = _SPEC

    def __init__(
        self,
        workspace: Path,
        *,
        writable: Sequence[Path] = (),
        confine_reads: bool = False,
        unconfined: bool = False,
        pass_env: Sequence[str] = (),
    ) -> None:
        """`workspace` is a resolved path. `pass_env` names variables to add to the usual ones."""
        self._workspace = workspace
        self._pass_env = tuple(pass_env)
        self._confinement = (
            None if unconfined else Confinement(workspace, writable, confine_reads=confine_reads)
        )

    def prepare(self, arguments: Arguments) -> Prepared:
        command, workdir = arguments["command"], arguments.get("workdir", "")
        _encode("workdir", workdir)
        call = _Call(_encode("command", command), workdir, arguments.get("stdin"), analyse(command))
        effect = Effect(reads=("*",)) if call.analysis.read_only else Effect()
        return Prepared(effect, partial(self._run, call))

    def can_read(self, path: Path) -> bool:
        """For a confined shell. With none, the user has said that it may read anything."""
        return self._confinement is not None and self._confinement.lets_read(path)

    def time_limit_ms(self, arguments: Arguments) -> int | None:
        asked = arguments.get("timeoutMs")
        # JSON Schema counts 5.0 as an integer.
        return int(asked) if isinstance(asked, int | float) and asked > 0 else None

    async def _run(self, call: _Call, spool: Spool, scope: BatchScope) -> Outcome:
        workdir = self._resolve(call.workdir)
        transcript = _Transcript(spool)
        try:
            launch = self._start(call, workdir, transcript, Leftovers.of(scope))
        except OSError as error:
            step = (
                "The user can reinstall toolwave."
                if str(error.filename).endswith(LAUNCHER.name)
                else "If the system is short of processes, files or space, run fewer calls at once."
            )
            raise ToolFailure(
                f"Could not start the command: {error}. {step}", started=False
            ) from error
        try:
            ending = await launch.wait()
        except OSError as error:
            raise ToolFailure(
                f"The command was stopped, because its output could not be stored: {error}."
                " Make it print less, or ask the user to free space in the temporary folder."
            ) from error
        return self._outcome(call.analysis, workdir, ending, transcript)

    def _resolve(self, workdir: str) -> Path:
        """Done at the start, since an earlier call may make the folder or change a symlink."""
        path = Path(os.path.realpath(self._workspace / workdir))
        if not path.is_relative_to(self._workspace):
            problem = f"is outside the workspace; use a folder in {self._workspace}"
        elif not os.path.isdir(path):
            problem = "is not a folder; create it first, or use one that exists"
        elif not os.access(path, os.X_OK):
            problem = "can't be entered; change its permissions, or use another folder"
        else:
            return path
        raise ToolFailure(f'workdir "{workdir or self._workspace}" {problem}.', started=False)

    def _start(
        self, call: _Call, workdir: Path, transcript: _Transcript, leftovers: Leftovers
    ) -> Launch:
        options = ["--unconfined"]
        if self._confinement:
            read_only = call.analysis.read_only
            options = self._confinement.launcher_options(leftovers.temp, read_only=read_only)
        launch = Launch(
            call.command,
            stdin=None if call.stdin is None else call.stdin.encode(errors="replace"),
            options=options,
            workdir=workdir,
            environment=command_environment(self._pass_env, leftovers.temp),
            on_output=transcript.write,
        )
        leftovers.add(launch)
        return launch

    def _outcome(
        self, analysis: Analysis, workdir: Path, ending: Ending, transcript: _Transcript
    ) -> Outcome:
        match ending.kind:
            case "exited":
                return self._exited(analysis, workdir, int(ending.detail), transcript)
            case "killed":
                transcript.add_line(f"[killed by signal {_signal_name(int(ending.detail))}]")
                return Outcome(transcript.spool, ok=False)
            case "failed":
                transcript.add_line(
                    f"[the command's launcher failed: {ending.detail}; the command may have had"
                    " effects, so check before running it again]"
                )
                return Outcome(transcript.spool, ok=False)
            case "unconfinable":
                raise ToolFailure(
                    f"The command was not run, because it can't be confined: {ending.detail}. The"
                    " user can run toolwave on Linux 5.13 or later with Landlock on, or pass"
                    " --unconfined to let commands write wherever the user can.",
                    started=False,
                )
            case "unstarted":
                raise ToolFailure(
                    f"Could not start bash: {ending.detail}. The user can check that bash is"
                    " installed and on the PATH, and that the system has processes to spare.",
                    started=False,
                )

    def _exited(
        self, analysis: Analysis, workdir: Path, code: int, transcript: _Transcript
    ) -> Outcome:
        ok = code == 0 or analysis.answered_no(code, workdir)
        if not ok and self._confinement:
            hint = self._confinement.hint(code, transcript.tail, read_only=analysis.read_only)
            if hint:
                transcript.add_line(hint)
        if code:
            transcript.add_line(f"[exit code: {code}]")
        return Outcome(transcript.spool, ok=ok, exit_code=code)


def _encode(name: str, text: str) -> bytes:
    if "\0" in text:
        raise InvalidCall(
            f"`{name}` has a NUL character, which bash can't take; remove it. To give a program"
            " a NUL, use `stdin` or printf '\\0'."
        )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidCall(
            f"`{name}` has half of a surrogate pair at character {error.start}; send valid Unicode."
        ) from None


def _signal_name(number: int) -> str:
    try:
        return f"{number} ({signal.Signals(number).name})"
    except ValueError:
        return str(number)
