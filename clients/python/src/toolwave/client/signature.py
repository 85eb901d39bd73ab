"""Turns a function's signature into a JSON Schema, and a call's JSON into its arguments."""

import inspect
import re
import types
import typing
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Annotated, Any, NotRequired, TypeAliasType, TypedDict

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import DataclassSchema

from toolwave.client.calls import Context

_CONTEXT_TEXT = re.compile(r"""(['"]|None \| |[\w.]*(Optional|Annotated)\[)*([\w.]+\.)?Context\b""")


class _ForModels(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # A title only repeats the name, at a cost in every prompt.

    def dataclass_schema(self, schema: DataclassSchema) -> JsonSchemaValue:
        if issubclass(schema["cls"], Context):
            raise TypeError("the model would supply a Context; give it one parameter of its own")
        return super().dataclass_schema(schema)


def context_parameter(function: Callable[..., Any]) -> str | None:
    for name, parameter in _parameters(function).items():
        if _is_context(parameter.annotation):
            return name
    return None


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """In `Context[User]`, or in the result's type, a name may be known only to a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def _is_context(hint: object) -> bool:
    if isinstance(hint, ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        return bool(_CONTEXT_TEXT.match(hint))
    origin = typing.get_origin(hint) or hint
    if isinstance(origin, TypeAliasType):
        return _is_context(call_evaluate_function(origin.evaluate_value, Format.FORWARDREF))
    wraps = origin in (Annotated, types.UnionType)
    return origin is Context or (wraps and any(map(_is_context, typing.get_args(hint))))


def describe(function: Callable[..., Any]) -> tuple[dict[str, Any], Callable[[str], Any]]:
    """Return the arguments' schema, and a function from their JSON to keyword arguments."""
    # What a partial has bound, perhaps a key or a database, is none of the model's business.
    skipped = {context_parameter(function), *getattr(function, "keywords", ())}
    inner = inspect.unwrap(getattr(function, "func", function))
    fields: dict[str, Any] = {}
    extra: Any = "forbid"
    for name, parameter in _parameters(function).items():
        if parameter.kind is parameter.VAR_KEYWORD:
            extra = "allow"
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"a model passes arguments by name, and {name} has none")
        elif name not in skipped:
            fields[name] = _field(parameter, getattr(inner, "__globals__", {}))
    arguments = TypedDict("arguments", fields)  # type: ignore[misc]
    adapter = pydantic.TypeAdapter(pydantic.with_config(extra=extra)(arguments))
    schema = adapter.json_schema(schema_generator=_ForModels)
    schema.pop("title", None)
    return schema, adapter.validator.validate_json


def _field(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    hint = typing.get_type_hints(holder, scope, include_extras=True)["hint"]
    default = parameter.default
    if default is parameter.empty:
        return hint
    info = default
    if not isinstance(default, FieldInfo):
        if not isinstance(default, str | int | float | Enum | None):
            return NotRequired[hint]  # Python supplies the object itself; pydantic would copy it.
        info = pydantic.Field(default=default)
    described: Any = Annotated[hint, info]
    return described if info.is_required() else NotRequired[described]
