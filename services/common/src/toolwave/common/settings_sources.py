"""Gathers the settings from flags, `TOOLWAVE_*` variables and `toolwave.toml`, in that order."""

import difflib
import logging
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from toolwave.common.settings import Declared, Route, Settings
from toolwave.wire.errors import Reason, ToolwaveError

log = logging.getLogger("toolwave")

TYPES: dict[str, Any] = {
    field.name: field.type
    for field in msgspec.structs.fields(Settings)
    if field.name not in ("routes", "effects")
}
_PREFIX = "TOOLWAVE_"
_RENEWED = ("token_file", "tls_cert", "tls_key", "tls_client_ca")


def default_config_file() -> Path:
    return platformdirs.user_config_path("toolwave") / "toolwave.toml"


def plain_type(name: str) -> Any:
    """A setting's type, without its constraints and description."""
    return typing.get_args(TYPES[name])[0]


def load_settings(
    flags: Mapping[str, object],
    config: Path | None = None,
    defaults: Mapping[str, object] | None = None,
) -> Settings:
    """`flags` that are None are unset. `defaults` replace the usual ones, for one command."""
    given = {name: value for name, value in flags.items() if value is not None}
    tables = given.pop("routes", None)
    effects = given.pop("effects", None)
    values = _convert(given, "")
    values = _from_environment() | values
    fallback = _convert(defaults or {}, "")
    workspace = (fallback | values).get("workspace")
    path = config or default_config_file()
    written = _read_file(path, config is not None, workspace)
    written_tables = written.pop("routes", {})
    written_effects = written.pop("effects", {})
    filed = _convert(written, f" in {path}", path.absolute().parent)
    where = "" if tables else f" in {path}"
    routes = _routes(tables or written_tables, where, filed, values)
    declared = _effects(effects or written_effects, "" if effects else f" in {path}")
    return Settings(**fallback | filed | values, routes=routes, effects=declared)


def _effects(tables: object, where: str) -> dict[str, Declared]:
    try:
        return msgspec.convert(tables, dict[str, Declared])
    except msgspec.ValidationError as error:
        example = '[effects."git__*"] and then writes = ["file:{repo_path}"]'
        raise _error(f"effects{where} is wrong: {error}; write, say, {example}") from None


def _routes(
    tables: object, where: str, weaker: dict[str, Any], stronger: dict[str, Any]
) -> dict[str, Route]:
    """A route's table overrides the file's top level, and flags and variables override both."""

    def limits(values: dict[str, Any]) -> dict[str, Any]:
        return {n: values[n] for n in Route.__struct_fields__ if n in values and n != "upstream"}

    if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise _error(f"routes{where} must be tables; write [routes.NAME] above each one's settings")
    routes = {}
    for name, table in tables.items():
        own = _convert(table, f" of the route {name!r}{where}")
        if stray := own.keys() - set(Route.__struct_fields__):
            raise _error(f"{min(stray)}{where} is not a route's setting; move it above [routes.*]")
        route = routes[name] = Route(**limits(weaker) | own | limits(stronger))
        if not route.guarded and (route.action == "compact" or not route.max_turn_prefill_ms):
            raise no_check(f"the route {name!r}{where}")
    return routes


def no_check(what: str) -> ToolwaveError:
    return _error(
        f"{what} has no check; set hard_ceiling_tokens, max_ttft_ms or max_cold_prefill_ms"
    )


def _from_environment() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, value in os.environ.items():
        if variable.startswith(_PREFIX) and value:
            name = variable.removeprefix(_PREFIX).lower()
            if name in TYPES:
                values |= _convert({name: value}, f" in {variable}")
            # Others are not all mistakes: Kubernetes sets TOOLWAVE_PORT for a service of that name.
            elif close := difflib.get_close_matches(name, TYPES, 1, 0.85):
                log.warning(
                    "%r is no setting; did you mean %s?", variable, _PREFIX + close[0].upper()
                )
    return values


def _read_file(path: Path, chosen: bool, workspace: Path | None) -> dict[str, Any]:
    if not chosen and not os.path.exists(path):
        return {}
    if not chosen and workspace and path.resolve().is_relative_to(workspace):
        raise _error(
            f"the settings file {path} lies in the workspace, where a model could change it; "
            "choose a narrower workspace, or name the file with --config to trust it"
        )
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise _error(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise _error(f"{path} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise _error(f"{path} is not valid TOML: {error}; correct that line") from None
    except RecursionError:
        raise _error(f"{path} is nested too deeply to be settings; check the path") from None


def _convert(raw: Mapping[str, object], where: str, folder: Path = Path()) -> dict[str, Any]:
    def to_path(_: type, value: Any) -> Path:
        path = folder / os.path.expanduser(value)
        # Kubernetes renews a secret by turning a link, so those are followed at each read.
        return Path(os.path.abspath(path) if name in _RENEWED else os.path.realpath(path))

    values = {}
    for key, value in raw.items():
        name = key.replace("-", "_")
        if name not in TYPES:
            close = difflib.get_close_matches(name.lower(), TYPES, 1)
            hint = f"did you mean {close[0]}?" if close else "`toolwave serve --help` lists them"
            raise _error(f"{key!r}{where} is no setting; {hint}")
        if typing.get_origin(plain_type(name)) is tuple:
            value = _split_lists(value)
        try:
            converted = msgspec.convert(
                _as_text(value), TYPES[name], strict=False, dec_hook=to_path
            )
        except msgspec.ValidationError as error:
            about = TYPES[name].__metadata__[-1].description
            raise _error(f"{name}{where} cannot be {value!r}: {error}. {about}") from None
        values[name] = converted
    return values


def _split_lists(value: object) -> list[object]:
    """`a,b` is two items, alone or within a list."""
    items: list[object] = []
    for item in value if isinstance(value, list | tuple | set) else [value]:
        if isinstance(item, str):
            items += filter(None, map(str.strip, item.split(",")))
        else:
            items.append(_as_text(item))
    return items


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _error(message: str) -> ToolwaveError:
    return ToolwaveError(Reason.INVALID_SETTING, message)
