"""A request to a model, as the budget service is told of it."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from toolwave.budget.conversation import Conversation, Shape
from toolwave.budget.curve import MAX_TOKENS
from toolwave.budget.dialects import Dialect, dialect_for
from toolwave.budget.dialects.base import encode
from toolwave.budget.records import Rewrite
from toolwave.budget.routes import NamedRoute, Routes
from toolwave.common import jsontext
from toolwave.common.jsontext import brief
from toolwave.v1 import budget_pb2 as pb
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.model_http import MODEL_PATHS

_MAX_NAME_CHARS = 500


class Rewritten(NamedTuple):
    rewrite: Rewrite
    conversation: Conversation
    origins: list[int | None]
    """Each item's index in the original; None for one that compaction wrote."""
    tail_start: int


@dataclass
class Ask:
    route: NamedRoute
    session: str
    """The caller's name for it, if any."""
    model: str
    dialect: Dialect | None = None
    original: Conversation | None = None
    marks: list[str] = field(default_factory=list)
    """The original's, since that is what the agent will send again."""
    context_tokens: int = 0
    rewritten: Rewritten | None = None

    def __post_init__(self) -> None:
        if max(map(len, (self.route.name, self.session, self.model))) > _MAX_NAME_CHARS:
            problem = f"a route's, session's or model's name is over {_MAX_NAME_CHARS} characters"
            raise ToolwaveError(Reason.INVALID_REQUEST, f"{problem}; shorten it")

    @property
    def conversation(self) -> Conversation | None:
        """As the backend gets it."""
        return self.rewritten.conversation if self.rewritten else self.original

    @property
    def tip(self) -> str:
        return self.marks[-1] if self.marks else ""

    @functools.cached_property
    def shape(self) -> Shape:
        return self.conversation.shape() if self.conversation else Shape()

    @functools.cached_property
    def body(self) -> bytes:
        """What to send in place of the caller's own bytes; empty if those are to go."""
        return encode(self.rewritten.conversation.document) if self.rewritten else b""

    def with_rewrite(self, rewritten: Rewritten) -> Ask:
        return replace(self, rewritten=rewritten)


def with_body(route: NamedRoute, session: str, dialect: Dialect, body: bytes, owner: str) -> Ask:
    conversation = dialect.read(body)
    marks = conversation.marks(jsontext.dumps([route.name, owner, session]))
    return Ask(route, session, conversation.model, dialect, conversation, marks)


def from_message(request: pb.ModelRequest, routes: Routes) -> Ask:
    try:
        route = routes.find(request.route, request.path)
    except ToolwaveError as error:
        raise ToolwaveError(Reason.INVALID_REQUEST, error.message) from None
    dialect = dialect_for(request.path)
    if dialect is None and (request.path or request.body):
        problem = f"the path {brief(request.path)} is no model API; it must end in one of"
        raise ToolwaveError(Reason.UNKNOWN_FORMAT, f"{problem} {', '.join(MODEL_PATHS)}")
    if dialect and request.body:
        return with_body(route, request.session, dialect, request.body, request.credential_digest)
    tokens = min(request.context_tokens, MAX_TOKENS)
    return Ask(route, request.session, request.model, dialect, context_tokens=tokens)
