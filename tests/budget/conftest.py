import contextlib

import pytest

from tests.budget.agent import Agent
from tests.budget.backend import Backend
from toolwave.budget.proxy.server import proxying
from toolwave.common.settings_sources import load_settings


@pytest.fixture
async def backend():
    async with Backend() as backend:
        yield backend


@pytest.fixture
async def proxy(backend):
    """Starts a proxy for the scripted backend, and gives an agent that is pointed at it."""
    async with contextlib.AsyncExitStack() as stack:

        async def started(**chosen) -> Agent:
            settings = load_settings({"upstream": backend.url, "listen": "127.0.0.1:0"} | chosen)
            address, running = await stack.enter_async_context(proxying(settings))
            return await stack.enter_async_context(Agent(f"http://{address}", running))

        yield started
