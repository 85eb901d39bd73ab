"""A request's conversation, in the same terms for every API."""

import hashlib
import zlib
from typing import Any, Literal

import msgspec

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]

IMAGE_TOKENS = 1000
_MESSAGE_BYTES = 16
"""What a chat template puts around a message, as so much text."""


class Result(msgspec.Struct, gc=False):
    id: str
    text: str
    images: int
    editable: bool
    """Its API takes plain text in its place."""


class Item(msgspec.Struct, gc=False):
    """One message. Its digest leaves out what agents shuffle, such as cache markers."""

    role: Role
    said: str = ""
    """Its own text, apart from calls and results."""
    calls: list[str] = []
    called: list[str] = []
    """Each call's name and arguments."""
    results: list[Result] = []
    size: int = _MESSAGE_BYTES
    """Bytes of text. Reasoning is left out, since many backends drop it."""
    images: int = 0
    digest: int = 0
    identity: str = ""
    """What stays the same for as long as it is the same conversation."""
    only_reasoning: bool = False
    is_empty: bool = False

    def count(self, text: str) -> None:
        data = text.encode()
        self.size += len(data)
        self.digest = zlib.crc32(data, self.digest)

    def say(self, text: str) -> None:
        self.said += text
        self.count(text)
        if self.role == "user":
            self.identity += text

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self.calls.append(call_id)
        self.called.append(called := f"{name} {arguments}")
        self.count(called)
        # Local servers number their calls, so ids alone would make two conversations one.
        self.identity += f"\0{call_id} {name} {zlib.crc32(arguments.encode())}"


class Shape(msgspec.Struct, frozen=True):
    """Enough of a request to say how the next one differs, with none of its text."""

    system_lines: list[int] = []
    tools: list[int] = []
    items: list[int] = []
    size: int = 0
    images: int = 0


class Conversation(msgspec.Struct):
    document: Json
    streams: bool
    system: str
    """The system prompt, where the API has a field for it."""
    tools: list[tuple[str, bytes]]
    """Each one's name and JSON."""
    items: list[Item]

    @property
    def model(self) -> str:
        return str(self.document.get("model") or "")

    @property
    def opening(self) -> int:
        """How many items at the start are system messages."""
        others = (n for n, item in enumerate(self.items) if item.role != "system")
        return next(others, len(self.items))

    @property
    def system_lines(self) -> list[str]:
        texts = [self.system, *(item.said for item in self.items[: self.opening])]
        return "\n".join(filter(None, texts)).split("\n")

    @property
    def preamble_size(self) -> int:
        return len(self.system.encode()) + sum(len(text) for _, text in self.tools)

    def shape(self) -> Shape:
        return Shape(
            [zlib.crc32(line.encode()) for line in self.system_lines],
            [zlib.crc32(text) for _, text in self.tools],
            [item.digest for item in self.items[self.opening :]],
            self.preamble_size + sum(item.size for item in self.items),
            sum(item.images for item in self.items),
        )

    def marks(self, owner: str) -> list[str]:
        """For each item, a name for the conversation up to there, private to `owner`.

        Only user texts and tool calls count, because agents rewrite all else as they go.
        """
        running, mark, marks = hashlib.sha256(owner.encode()), "", []
        for item in self.items:
            if item.identity:
                running.update(f"\0\0{item.identity}".encode())
                mark = running.hexdigest()[:32]
            marks.append(mark)
        return marks
