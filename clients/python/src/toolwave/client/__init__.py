"""The Python client. Tools stay in this process; ordering and parsing are the dispatcher's."""

from toolwave.client.blocking import BlockingDispatcher
from toolwave.client.budget import BlockingBudget, Budget
from toolwave.client.calls import CancelToken, Context, ToolCall
from toolwave.client.dispatcher import Dispatcher
from toolwave.client.replies import ToolError
from toolwave.client.results import BatchResult, CallResult, PlannedCall, Progress
from toolwave.client.tools import Tool, tool
from toolwave.wire.errors import Reason, ToolwaveError
from toolwave.wire.image import Image
from toolwave.wire.tls import Tls

__all__ = [
    "BatchResult",
    "BlockingBudget",
    "BlockingDispatcher",
    "Budget",
    "CallResult",
    "CancelToken",
    "Context",
    "Dispatcher",
    "Image",
    "PlannedCall",
    "Progress",
    "Reason",
    "Tls",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolwaveError",
    "tool",
]
