"""Anthropic Messages."""

import re
from collections.abc import Sequence

from toolwave.common.formats.arguments import CUT_OFF
from toolwave.common.formats.turn import Json, Reply, Turn, objects

_ACCEPTED_ID = re.compile(r"[A-Za-z0-9_-]+")
_CUT_OFF = ("max_tokens", "model_context_window_exceeded", "refusal", "schema_enforcement_failed")


class AnthropicTurn(Turn):
    def __init__(self, message: Json) -> None:
        # A null reason is what an SDK leaves when its stream ends early.
        super().__init__(cut_off=message.get("stop_reason", "") in (*_CUT_OFF, None))
        self._blocks = objects(message["content"], "`content`")
        self._uses = [block for block in self._blocks if block.get("type") == "tool_use"]
        for block in self._blocks:
            block.pop("parsed_output", None)  # The SDK's helpers add this.
        for block in self._uses:
            if block.get("caller") is None:
                block.pop("caller", None)
            if not _ACCEPTED_ID.fullmatch(str(block.get("id"))):
                block["id"] = None
            block["input"] = self._add_call(self._claim_id(block, "id"), block, "input").arguments
        if self.cut_off and self._uses and self._uses[-1] is self._blocks[-1]:
            # The API hands over a cut-off input as a well-formed object that lacks its end.
            self.calls[-1].problem = CUT_OFF

    def answer(self, replies: Sequence[Reply]) -> list[Json]:
        results = []
        for block, reply in zip(self._uses, replies, strict=True):
            result = {"type": "tool_result", "tool_use_id": block["id"], "content": reply.text}
            if reply.images:
                result["content"] = [{"type": "text", "text": reply.text}] + [
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": i.media_type, "data": i.base64},
                    }
                    for i in reply.images
                ]
            if not reply.ok:
                result["is_error"] = True
            if block.get("toolset_name"):
                result["toolset_name"] = block["toolset_name"]
            results.append(result)
        messages = [("assistant", self._blocks), ("user", results)]
        return [{"role": role, "content": content} for role, content in messages if content]

    @staticmethod
    def tool_schema(name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}
