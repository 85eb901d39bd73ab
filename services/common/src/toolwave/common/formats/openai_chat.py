"""OpenAI Chat Completions, and the many servers that imitate it."""

from collections.abc import Sequence

from toolwave.common.formats.turn import Json, Reply, Turn, objects, unknown_format

_NORMAL_ENDS = {
    *("stop", "tool_calls", "tool_call", "function_call", "tool_use"),
    *("end_turn", "stop_sequence", "eos", "eos_token", "complete"),
}
"""Servers keep inventing words for the other kind, such as `abort` and `repetition`."""


class ChatTurn(Turn):
    def __init__(self, message: Json, finish_reason: object = None) -> None:
        super().__init__(cut_off=str(finish_reason or "stop").lower() not in _NORMAL_ENDS)
        self._message = message
        message.setdefault("role", "assistant")
        message.pop("parsed", None)  # The SDK's helpers add this and `parsed_arguments`.
        if not message.get("tool_calls"):
            if message.get("function_call"):
                raise unknown_format("it has the retired `function_call`, not `tool_calls`")
            message.pop("tool_calls", None)  # OpenAI refuses an empty list.
            return
        for entry in objects(message["tool_calls"], "`tool_calls`"):
            call_id = self._claim_id(entry, "id")
            function = entry.get("function")
            if not isinstance(function, dict):
                if isinstance(entry.get("custom"), dict):
                    self._add_custom_call(call_id, entry["custom"])
                    continue
                function = entry["function"] = {}
            entry["type"] = "function"
            function.pop("parsed_arguments", None)
            self._add_function_call(call_id, function)

    def answer(self, replies: Sequence[Reply]) -> list[Json]:
        messages = [self._message]
        shown: list[Json] = []
        for call, reply in zip(self.calls, replies, strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": reply.text})
            for image in reply.images:
                shown.append({"type": "text", "text": f"Image from tool call {call.id}:"})
                shown.append({"type": "image_url", "image_url": {"url": image.data_url}})
        if shown:  # A tool message can hold only text.
            messages.append({"role": "user", "content": shown})
        return messages

    @staticmethod
    def tool_schema(name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}
