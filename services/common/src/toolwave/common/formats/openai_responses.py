"""OpenAI Responses."""

from collections.abc import Sequence

from toolwave.common.formats.turn import Json, Reply, Turn, objects, unknown_format

_ANSWERED = ("function_call", "custom_tool_call")
_UNANSWERABLE = ("apply_patch_call", "computer_call", "local_shell_call", "shell_call")
"""Calls that the client must run and answer in a shape of their own."""


class ResponsesTurn(Turn):
    def __init__(self, items: list[object], status: object = None) -> None:
        self._items = [_as_input(item) for item in objects(items, "`output`")]
        self._call_items = [item for item in self._items if item.get("type") in _ANSWERED]
        statuses = [status, *(item.get("status") for item in self._call_items)]
        super().__init__(cut_off=any(status not in (None, "completed") for status in statuses))
        self._refuse_unanswerable()
        item_ids: set[str] = set()
        for item in self._call_items:
            if (item_id := str(item.get("id", ""))) in item_ids or not item_id:
                item.pop("id", None)
            item_ids.add(item_id)
            add = (
                self._add_function_call
                if item["type"] == "function_call"
                else self._add_custom_call
            )
            add(self._claim_id(item, "call_id"), item)

    def _refuse_unanswerable(self) -> None:
        answered = {
            str(item.get("call_id"))
            for item in self._items
            if str(item.get("type")).endswith("_output")
        }
        for item in self._items:
            if item.get("type") == "tool_use":
                raise unknown_format("it is the `content` of an Anthropic message, not the message")
            clients = item.get("type") in _UNANSWERABLE or item.get("execution") == "client"
            if clients and str(item.get("call_id")) not in answered:
                raise unknown_format(f"it has a {item.get('type')}, which is no function call")

    def answer(self, replies: Sequence[Reply]) -> list[Json]:
        items = list(self._items)
        for item, reply in zip(self._call_items, replies, strict=True):
            output: str | list[Json] = reply.text
            if reply.images:
                output = [{"type": "input_text", "text": reply.text}]
                output += [
                    {"type": "input_image", "image_url": image.data_url, "detail": "auto"}
                    for image in reply.images
                ]
            result = {
                "type": f"{item['type']}_output",
                "call_id": item["call_id"],
                "output": output,
            }
            if "caller" in item:
                result["caller"] = item["caller"]
            items.append(result)
        return items

    @staticmethod
    def tool_schema(name: str, description: str, schema: Json) -> Json:
        # Strict mode, the default here, would refuse any schema with an optional property.
        return {
            "type": "function",
            "name": name,
            "description": description,
            "parameters": schema,
            "strict": False,
        }


def _as_input(item: Json) -> Json:
    """Drop what the SDK adds to an item and the API does not take back."""
    item.pop("parsed_arguments", None)
    if isinstance(parts := item.get("content"), list):
        for part in objects(parts, "`content`"):
            part.pop("parsed", None)
            if part.get("logprobs", ()) is None:
                del part["logprobs"]
    if item.get("type") in (*_ANSWERED, "message", "reasoning"):
        return {key: value for key, value in item.items() if value is not None}
    return item
