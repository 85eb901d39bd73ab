"""`@tool`: a function, and what it declares."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack, overload

from toolwave.v1 import dispatcher_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
lazy from toolwave.client import signature


class Declarations(TypedDict, total=False):
    reads: str | Sequence[str]
    """Resources, as templates over the arguments: `"file:{path}"`, `"db"`, `"*"`."""
    writes: str | Sequence[str]
    read_only: bool
    """It changes nothing. With no `reads`, it may read anything."""
    exclusive: bool
    """It runs alone, across its session's batches."""
    max_concurrent: int
    timeout_ms: int
    name: str
    description: str
    """The docstring by default."""
    schema: Mapping[str, Any]
    """In place of the signature's. The function then gets plain JSON values."""


class Hosted(NamedTuple):
    """A tool that is ready to be registered and called."""

    declaration: pb.Tool
    function: Callable[..., Any]
    parse: Callable[[str], dict[str, Any]]
    context_parameter: str | None
    is_async: bool


class Tool[**P, R]:
    """A function with its declarations. It can still be called directly."""

    def __init__(self, function: Callable[P, R], **declared: Unpack[Declarations]) -> None:
        if unknown := declared.keys() - Declarations.__annotations__.keys():
            known = ", ".join(Declarations.__annotations__)
            raise TypeError(f"@tool takes no {min(unknown)}; it takes {known}")
        if isinstance(function, Tool):
            declared = function.declared | declared
            function = function.function
        functools.update_wrapper(self, function)
        self.function: Callable[P, R] = function
        self.declared: Declarations = declared
        self._inner = getattr(function, "func", function)
        self.name = declared.get("name") or getattr(self._inner, "__name__", "")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """A decorated method is a tool of its instance."""
        if instance is None:
            return self
        return Tool(self.function.__get__(instance, owner), **self.declared)

    @functools.cached_property
    def hosted(self) -> Hosted:
        try:
            return self._host()
        except (TypeError, ValueError, NameError, RuntimeError) as error:
            problem = f"the tool {self.name!r} cannot be registered: {error}"
            raise ToolwaveError(Reason.INVALID_TOOL, problem) from error

    def _host(self) -> Hosted:
        declared, function = self.declared, self.function
        reads, writes = _listed(declared.get("reads", ())), _listed(declared.get("writes", ()))
        if declared.get("read_only"):
            if writes:
                raise ValueError("it is read_only and has writes; drop one of them")
            reads = reads or ["*"]
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it is a generator; return its result in one piece")
        parse: Callable[[str], Any]
        if "schema" in declared:
            schema, parse = dict(declared["schema"]), json.loads
        else:
            schema, parse = signature.describe(function)
        declaration = pb.Tool(
            name=self.name,
            description=declared.get("description") or inspect.getdoc(self._inner) or "",
            schema_json=json.dumps(schema),
            reads=reads,
            writes=writes,
            exclusive=declared.get("exclusive"),
            max_concurrent=declared.get("max_concurrent", 0),
            timeout_ms=declared.get("timeout_ms", 0),
        )
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return Hosted(declaration, function, parse, signature.context_parameter(function), is_async)


@overload
def tool[**P, R](function: Callable[P, R], /, **declared: Unpack[Declarations]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**declared: Unpack[Declarations]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **declared: Unpack[Declarations]) -> Any:
    """Make a function, async or not, a tool. Its schema comes from its signature.

    Declare what it `reads` and `writes`, and calls that do not conflict run at the same time.
    A tool that declares nothing runs alone.
    """
    if function is None:
        return functools.partial(Tool, **declared)
    return Tool(function, **declared)


def _listed(resources: str | Sequence[str]) -> list[str]:
    return [resources] if isinstance(resources, str) else list(resources)
