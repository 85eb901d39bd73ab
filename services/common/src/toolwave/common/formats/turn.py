"""What the three formats have in common."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from toolwave.common import jsontext
from toolwave.common.formats.arguments import CUT_OFF, read_arguments
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.image import Image

Json = dict[str, Any]

NAMELESS = "invalid_tool"
"""Stands in the history for a missing name, which providers refuse."""


class ToolCall(msgspec.Struct, gc=False):
    id: str
    tool: str
    arguments: Json
    arguments_json: str | None = None
    """The text that `arguments` came from, where there is one."""
    problem: str | None = None
    """Why it must not run."""


class Reply(Protocol):
    """One call's result, as the model is to see it."""

    @property
    def text(self) -> str: ...
    @property
    def ok(self) -> bool: ...
    @property
    def images(self) -> Sequence[Image]: ...


class Turn(ABC):
    """A model's turn. Reading it repairs, in place, what the provider would refuse as history."""

    def __init__(self, cut_off: bool) -> None:
        self.cut_off = cut_off
        """The model did not get to end its turn."""
        self.calls: list[ToolCall] = []
        self._ids: set[str] = set()

    @abstractmethod
    def answer(self, replies: Sequence[Reply]) -> list[Json]:
        """The messages to append: the turn itself, then a result for each of its calls."""

    def _claim_id(self, holder: Json, key: str) -> str:
        call_id = holder.get(key)
        if not isinstance(call_id, str) or not call_id or call_id in self._ids:
            # Nine letters and digits suit every provider; Mistral accepts nothing else.
            alphabet = string.ascii_letters + string.digits
            call_id = holder[key] = "".join(secrets.choice(alphabet) for _ in range(9))
        self._ids.add(call_id)
        return call_id

    def _add_call(self, call_id: str, holder: Json, arguments_key: str) -> ToolCall:
        name = holder.get("name")
        arguments, text, problem = read_arguments(holder.get(arguments_key))
        if not isinstance(name, str) or not name:
            name = holder["name"] = NAMELESS
            problem = "the call names no tool; give a tool's name"
        call = ToolCall(call_id, name, arguments, text, problem)
        self.calls.append(call)
        return call

    def _add_function_call(self, call_id: str, holder: Json) -> None:
        """OpenAI's formats hold the arguments as JSON text."""
        call = self._add_call(call_id, holder, "arguments")
        if call.arguments_json is None and self.cut_off and not call.arguments:
            call.problem = CUT_OFF
        holder["arguments"] = call.arguments_json or jsontext.dumps(call.arguments)

    def _add_custom_call(self, call_id: str, holder: Json) -> None:
        problem = "it is a free-text (custom) call; call a function tool with JSON arguments"
        self.calls.append(ToolCall(call_id, str(holder.get("name")), {}, None, problem))


def objects(value: object, what: str) -> list[Json]:
    if isinstance(value, list) and set(map(type, value)) <= {dict}:
        return value
    raise unknown_format(f"its {what} must be a list of objects")


def unknown_format(detail: str) -> ToolwaveError:
    return ToolwaveError(
        Reason.UNKNOWN_FORMAT,
        f"the turn is in no known format: {detail}. Send an assistant message or a whole response "
        "from OpenAI Chat, OpenAI Responses or Anthropic Messages, or run_tools arguments, "
        'which look like {"steps": [{"tool": ..., "arguments": {...}}]}',
    )
