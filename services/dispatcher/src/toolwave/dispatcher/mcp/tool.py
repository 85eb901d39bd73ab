"""One tool of a mounted MCP server."""

import asyncio
import base64
from functools import partial

from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from toolwave.common import jsontext
from toolwave.dispatcher.effects import EffectTemplate
from toolwave.dispatcher.mcp.server import McpServer
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import (
    Arguments,
    BatchScope,
    Effect,
    Image,
    Outcome,
    Prepared,
    ServerTool,
    ToolFailure,
    ToolSpec,
)

_HTTP_FAILURE = "Server returned an error response"
"""All that the SDK says of a status such as a gateway's 502."""


class McpTool(ServerTool):
    def __init__(
        self, spec: ToolSpec, server: McpServer, own_name: str, folder: str, stop_grace_ms: int
    ) -> None:
        self.spec, self._server, self._own_name = spec, server, own_name
        self._template, self._folder = EffectTemplate(spec.effect), folder
        self._stop_grace_s = stop_grace_ms / 1000

    def prepare(self, arguments: Arguments) -> Prepared:
        return Prepared(self.foresee(arguments), partial(self._run, arguments))

    def foresee(self, arguments: Arguments) -> Effect:
        template = self._template
        return template.fill(arguments, self._folder) if template.varies else self.spec.effect

    async def _run(self, arguments: Arguments, _spool: Spool, _scope: BatchScope) -> Outcome:
        try:
            return _outcome(await self._server.call(self._own_name, arguments))
        except ConnectionClosedError:
            return Outcome("", ok=False, lost_host=self._server.title)
        except MCPError as error:
            if error.message == _HTTP_FAILURE:
                return Outcome("", ok=False, lost_host=self._server.title)
            refused = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            what = "refused the call" if refused else "failed, and the call may have had effects"
            raise ToolFailure(f"{self._server.title} {what}: {error.message}") from None
        except ValueError:
            problem = "gave a malformed result; the call may have had effects"
            raise ToolFailure(f"{self._server.title} {problem}") from None
        except asyncio.CancelledError:
            # MCP has no answer to a cancel, so nothing can confirm that a write has stopped.
            if not self.spec.effect.read_only:
                await asyncio.sleep(self._stop_grace_s + 0.05)
            raise


def _outcome(result: types.CallToolResult) -> Outcome:
    texts, images = [], []
    for part in result.content:
        match part:
            case types.TextContent(text=text):
                texts.append(text)
            case types.ImageContent():
                images.append(Image(part.mime_type, base64.b64decode(part.data)))
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                texts.append(text)
            case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
                if (blob.mime_type or "").startswith("image/"):
                    images.append(Image(blob.mime_type or "", base64.b64decode(blob.blob)))
                else:
                    texts.append(f"[the binary resource {blob.uri} was left out]")
            case types.ResourceLink():
                texts.append(f"[{part.name}]({part.uri})")
            case _:
                texts.append(f"[content of the type {part.type} was left out]")
    value = result.structured_content
    structured = "" if value is None else jsontext.dumps(value)
    text = "\n".join(texts) or structured or ("(see the image)" if images else "")
    return Outcome(text, not result.is_error, images=images, structured_json=structured)
