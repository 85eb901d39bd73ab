"""What is stored for a request id: the token of the attempt that holds it, then MessagePack."""

import msgspec

from toolwave.dispatcher.batch import Place

TOKEN_BYTES = 12


class RequestRecord(msgspec.Struct, omit_defaults=True):
    digest: bytes
    server: str = ""
    """Where it runs now. Empty once the attempt has left a whole account."""
    started: list[Place] = []
    """The calls that may change something, each noted before it starts."""
    results: list[tuple[Place, bytes]] = []
    """CallResult messages, from the attempts that lost their caller."""
    done: bool = False
    answer: bytes = b""
    """The RunBatchResponse. A long one is in a table of bounded size, under the token."""

    def packed(self, token: bytes) -> bytes:
        return token + msgspec.msgpack.encode(self)


def unpack(data: bytes) -> RequestRecord:
    return msgspec.msgpack.decode(data[TOKEN_BYTES:], type=RequestRecord)
