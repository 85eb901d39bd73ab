"""Gives a command one flag for each setting, so that the two cannot drift apart."""

import inspect
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any

import msgspec
import typer

from toolwave.common.settings import Settings
from toolwave.common.settings_sources import TYPES, plain_type

PANELS = {
    "upstream": "Backend",
    "hard_ceiling_tokens": "Budget",
    "route": "Backend",
    "heartbeat_ms": "Proxy",
    "workspace": "Tools",
    "agent_url": "Sub-agents",
    "listen": "Serving",
    "state_dir": "State",
    "max_steps": "Defaults for run_tools",
    "turn_max_calls": "Defaults for a turn",
    "stop_grace_ms": "Limits",
}
"""Each panel of the help, by its first setting."""
_METAVARS = {
    "workspace": "DIR",
    "writable": "DIR",
    "state_dir": "DIR",
    "telemetry_path": "FILE",
    "listen": "HOST:PORT",
    "budget_address": "HOST:PORT",
    "mcp_config": "FILE",
    "agent_url": "URL",
    "agent_model": "NAME",
    "agent_api": "API",
    "tls_cert": "FILE",
    "tls_key": "FILE",
    "tls_client_ca": "FILE",
    "token_file": "FILE",
    "health_listen": "HOST:PORT",
    "log_format": "FORMAT",
    "valkey_url": "URL",
    "upstream": "URL",
    "route": "NAME",
    "action": "ACTION",
}


def with_settings[Command: Callable[..., None]](
    shown: Collection[str], hidden: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace a command's `**settings` with the flags of these panels."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        panel = ""
        for field in msgspec.structs.fields(Settings):
            panel = PANELS.get(field.name, panel)
            if field.name in TYPES and (panel in shown or panel in hidden):
                parameters.append(_flag(field, panel, panel in hidden))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(field: msgspec.structs.FieldInfo, panel: str, hidden: bool) -> inspect.Parameter:
    # Values arrive as text, and are checked in the one place that checks every source.
    kind = plain_type(field.name)
    is_list = typing.get_origin(kind) is tuple
    given: Any = bool if kind is bool else list[str] if is_list else str
    default = ",".join(field.default) if is_list else field.default
    if field.name == "listen":  # It differs by command.
        default = None
    option = typer.Option(
        help=field.type.__metadata__[-1].description,
        metavar=None if kind is bool else _METAVARS.get(field.name, "LIST" if is_list else "N"),
        show_default=str(default) if default not in (None, "", False, msgspec.NODEFAULT) else False,
        rich_help_panel=panel,
        hidden=hidden,
    )
    annotation = Annotated[given | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
