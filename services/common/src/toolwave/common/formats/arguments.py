"""A call's arguments, as models really write them."""

from typing import Any

from toolwave.common import jsontext
from toolwave.wire.errors import ToolwaveError

CUT_OFF = (
    "the arguments were cut off before their end; send the call again, "
    "in smaller pieces if it is long"
)


def read_arguments(raw: object) -> tuple[dict[str, Any], str | None, str | None]:
    """Return the arguments, their JSON text if `raw` held it, and what is wrong with them.

    Nothing at all means no arguments, and an object that was encoded twice is decoded twice.
    Broken JSON is never mended: the guess could write half a file.
    """
    text = None
    for _ in range(2):
        if not isinstance(raw, str) or not raw or raw.isspace():
            break
        try:
            text, raw = raw, jsontext.loads(raw, "the arguments")
        except jsontext.CutOff:
            return {}, None, CUT_OFF
        except ToolwaveError as error:
            return {}, None, error.message
    if isinstance(raw, dict):
        return raw, text, None
    if raw is None or (isinstance(raw, str) and not raw.strip()):
        return {}, None, None
    shape = 'a JSON object of names and values, such as {"name": "value"}'
    return {}, None, f"the arguments must be {shape}, not {jsontext.brief(raw)}"
