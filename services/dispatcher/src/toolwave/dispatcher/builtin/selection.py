"""Which built-in tools the settings turn on."""

import logging
import os
from pathlib import Path

from toolwave.common.settings import Settings
from toolwave.common.settings_sources import default_config_file
from toolwave.dispatcher.builtin.files import Edit, Glob, Grep, Read, Workspace, Write
from toolwave.dispatcher.builtin.shell import Bash
from toolwave.dispatcher.builtin.web import WebFetch
from toolwave.dispatcher.tool import ServerTool
from toolwave.wire.errors import Reason, ToolwaveError

log = logging.getLogger("toolwave")

_PERMISSIONS = {"write": "write", "edit": "write", "bash": "shell", "web_fetch": "web"}


def select(settings: Settings, serving: bool) -> tuple[list[ServerTool], dict[str, str]]:
    """Return the tools that are on and, for each of the others, the flags that it lacks."""
    tools: list[ServerTool] = []
    if (root := settings.workspace) is not None:
        _check_folder("workspace", root)
        private = [settings.state_dir.resolve(), default_config_file().resolve()]
        secrets = [path for path in (settings.token_file, settings.tls_key) if path]
        private += [path.resolve() for path in secrets]
        workspace = Workspace(root, private)
        tools += [Read(workspace), Grep(workspace), Glob(workspace)]
        if "write" in settings.allow:
            tools += [Write(workspace), Edit(workspace)]
        if "shell" in settings.allow:
            for folder in settings.writable:
                _check_folder("writable", folder)
            if serving and any(map(private[0].is_relative_to, (root, *settings.writable))):
                log.warning("shell commands can reach the state folder %s; move it", private[0])
            shell = Bash(
                root,
                writable=settings.writable,
                confine_reads=serving,
                unconfined=settings.unconfined,
                pass_env=settings.shell_env,
            )
            for path in secrets if serving else ():
                if shell.can_read(path):
                    problem = f"shell commands could read {path}; move it under /run or /var"
                    raise ToolwaveError(Reason.INVALID_SETTING, problem)
            tools.append(shell)
    elif needy := set(settings.allow) - {"web", "write" if settings.mcp_config else ""}:
        problem = (
            f"allowing {min(needy)} needs a folder to work in; set workspace (--workspace DIR)"
        )
        raise ToolwaveError(Reason.INVALID_SETTING, problem)
    if "web" in settings.allow:
        try:
            tools.append(WebFetch(settings.web_allow))
        except ValueError as error:
            raise ToolwaveError(Reason.INVALID_SETTING, str(error)) from None

    withheld = {}
    for name in ("read", "grep", "glob", *_PERMISSIONS):
        flags = ["--workspace DIR"] if root is None and name != "web_fetch" else []
        if name in _PERMISSIONS and _PERMISSIONS[name] not in settings.allow:
            flags.append(f"--allow {_PERMISSIONS[name]}")
        if flags:
            withheld[name] = f"is turned off; the user can turn it on with {' '.join(flags)}"
    return tools, withheld


def _check_folder(setting: str, path: Path) -> None:
    if path == path.parent:
        problem = f"{setting} cannot be /, which would confine nothing; name a project's folder"
        raise ToolwaveError(Reason.INVALID_SETTING, problem)
    if not os.path.isdir(path):
        problem = f"{setting} {path} is not a folder; create it, or correct the path"
        raise ToolwaveError(Reason.INVALID_SETTING, problem)
