"""The `web_fetch` tool."""

import asyncio
import importlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from toolwave.dispatcher.builtin.files.base import object_schema
from toolwave.dispatcher.builtin.files.threads import in_thread
from toolwave.dispatcher.builtin.web.addresses import AddressPolicy
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import (
    Arguments,
    BatchScope,
    Effect,
    InvalidCall,
    Outcome,
    Prepared,
    ServerTool,
    ToolSpec,
)
lazy from toolwave.dispatcher.builtin.web.download import download


class WebFetch(ServerTool):
    spec = ToolSpec(
        "web_fetch",
        "Fetch a public URL. HTML comes back as Markdown, other text as it is, images as images.",
        object_schema({"url": {"type": "string", "description": "An http or https URL."}}),
        Effect(reads=("web",)),
    )

    def __init__(self, allowed: Sequence[str] = ()) -> None:
        """Raise `ValueError` if an entry is no host name, address or CIDR range."""
        self._policy = AddressPolicy(allowed)

    def prepare(self, arguments: Arguments) -> Prepared:
        url = arguments["url"].strip()
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return Prepared(self.spec.effect, partial(self._run, url))
        raise InvalidCall(
            f'"{url[:200]}" is not an http or https URL; give one such as https://example.com/page'
        )

    async def _run(self, url: str, spool: Spool, scope: BatchScope) -> Outcome:
        # Importing aiohttp on the loop would stall every other call for a quarter of a second.
        await asyncio.to_thread(importlib.import_module, f"{__package__}.download")
        page = await download(url, self._policy)
        return await in_thread(lambda stop: page.outcome())
