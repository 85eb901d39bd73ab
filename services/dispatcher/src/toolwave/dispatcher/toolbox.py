"""The tools that a batch may call: the server's, and those that its caller registered."""

import difflib
import fnmatch
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jsonschema_rs

from toolwave.common import jsontext
from toolwave.common.formats import TOOL_SCHEMAS
from toolwave.common.jsontext import brief
from toolwave.common.settings import Settings
from toolwave.dispatcher.effects import EffectTemplate
from toolwave.dispatcher.own_tools import RESERVED, policy
from toolwave.dispatcher.tool import Arguments, Effect, ServerTool, ToolSpec
from toolwave.scheduler import Traits
from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_SHOWN_ERRORS = 3
_SHOWN_TOOLS = 30
_cap_numbers = itertools.count()


class Entry:
    """A tool, with all that can be worked out before it is called."""

    def __init__(self, spec: ToolSpec, server_tool: ServerTool | None = None) -> None:
        self.spec = spec
        self.server_tool = server_tool
        self.batches = server_tool is None and spec.name in RESERVED
        """Its arguments are a batch."""
        self.template = EffectTemplate(spec.effect)
        try:
            # Offline, or a schema's $ref could make the server fetch a URL or read a file.
            self._validator = jsonschema_rs.validator_for(
                spec.schema, offline=True, mask="the value"
            )
        except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError) as error:
            problem = f"its schema is not valid JSON Schema: {error.message[:300]}"
            raise ValueError(problem) from None
        self.accepts = self._validator.is_valid
        self._cap = (next(_cap_numbers), spec.max_concurrent) if spec.max_concurrent else None
        self.plain_traits = self.traits(spec.effect, spec.timeout_ms)

    def traits(self, effect: Effect, timeout_ms: int | None) -> Traits:
        return Traits(effect.reads, effect.writes, self.spec.exclusive, self._cap, timeout_ms)

    def objection(self, arguments: Arguments) -> str:
        """What is wrong with arguments that `accepts` refused."""
        errors = itertools.islice(self._validator.iter_errors(arguments), _SHOWN_ERRORS)
        faults = "; ".join(
            ": ".join(filter(None, [".".join(map(str, error.instance_path)), error.message]))[:300]
            for error in errors
        )
        names = ", ".join(self.spec.schema.get("properties", ()))
        takes = f" It takes: {names}." if names else ""
        return (
            f"the arguments do not fit {self.spec.name}: {faults}.{takes} Send it again, corrected"
        )


class Toolbox:
    def __init__(
        self,
        entries: Iterable[Entry],
        withheld: Mapping[str, str],
        problems: Sequence[str] = (),
        with_policy: bool = False,
    ) -> None:
        """The first entry of a name holds. `withheld` says, by pattern, why tools are not here."""
        self.entries: dict[str, Entry] = {}
        for entry in entries:
            self.entries.setdefault(entry.spec.name, entry)
        self._withheld, self._problems = withheld, problems
        self.policy = policy("run_parallel" in self.entries) if with_policy else ""

    def without(self, name: str, why: str) -> Toolbox:
        entries = (entry for entry in self.entries.values() if entry.spec.name != name)
        return Toolbox(entries, {**self._withheld, name: why}, self._problems, bool(self.policy))

    def missing(self, name: str) -> str:
        """What to tell a model that called a tool which is not here."""
        for pattern, why in self._withheld.items():
            if fnmatch.fnmatchcase(name[:200], pattern):
                return f"the tool {name[:128]} {why}"
        known = list(self.entries)
        if len(known) > _SHOWN_TOOLS:
            known = difflib.get_close_matches(name[:128], known, 5, 0)
        return f"there is no tool {brief(name)}; use one of: {', '.join(known)}"

    def listing(self) -> pb.ListToolsResponse:
        specs = [entry.spec for entry in self.entries.values()]
        return pb.ListToolsResponse(
            tools=[
                pb.Tool(
                    name=spec.name,
                    description=spec.description,
                    schema_json=jsontext.dumps(spec.schema),
                    reads=spec.effect.reads,
                    writes=spec.effect.writes,
                    exclusive=spec.exclusive,
                    max_concurrent=spec.max_concurrent or 0,
                    timeout_ms=spec.timeout_ms or 0,
                )
                for spec in specs
            ],
            policy=self.policy,
            problems=self._problems,
            schemas_json={
                name: jsontext.dumps([shape(s.name, s.description, s.schema) for s in specs])
                for name, shape in TOOL_SCHEMAS.items()
            },
        )


def hosted_entries(tools: Iterable[pb.Tool], settings: Settings) -> list[Entry]:
    hosted: dict[str, Entry] = {}
    for tool in tools:
        try:
            if tool.name in hosted or tool.name in RESERVED:
                raise ValueError("another tool has that name; rename it")
            hosted[tool.name] = _hosted_entry(tool, settings)
        except (ValueError, ToolwaveError) as error:
            problem = f"the tool {brief(tool.name)} cannot be registered: {error}"
            raise ToolwaveError(Reason.INVALID_TOOL, problem) from None
    return list(hosted.values())


def exclusive_by_name(name: str, settings: Settings) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in settings.exclusive_tools)


def _hosted_entry(tool: pb.Tool, settings: Settings) -> Entry:
    if not _NAME.fullmatch(tool.name):
        raise ValueError("a name is 1 to 128 letters, digits, `_`, `-` or `.`")
    schema: Any = jsontext.loads(tool.schema_json or "{}", "its schema")
    if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
        raise ValueError('its schema must describe an object: {"type": "object", ...}')
    spec = ToolSpec(
        tool.name,
        tool.description,
        schema,
        Effect(tuple(tool.reads), tuple(tool.writes)),
        tool.exclusive if tool.HasField("exclusive") else exclusive_by_name(tool.name, settings),
        tool.max_concurrent or None,
        tool.timeout_ms or None,
    )
    entry = Entry(spec)
    check_fields(entry.template, schema)
    return entry


def check_fields(template: EffectTemplate, schema: dict[str, Any]) -> None:
    if "properties" in schema and (strays := template.fields - schema["properties"].keys()):
        names = ", ".join(schema["properties"])
        raise ValueError(
            f"its effect names {{{min(strays)}}}, which is none of its arguments: {names}"
        )
