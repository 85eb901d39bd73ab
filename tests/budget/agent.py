"""A bare HTTP client for a model API, and conversations to send with it."""

import asyncio
import random

import aiohttp

from toolwave.client import Budget

CHAT = "/v1/chat/completions"


def words(tokens, seed=0):
    """Text that the scripted backend counts as this many tokens."""
    pick = random.Random(seed).choices
    return " ".join(pick(["red", "fox", "ran", "far", "off", "and", "hid"], k=tokens)) + " "


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


class Agent:
    def __init__(self, url, proxy):
        self.url, self._proxy, self.route = url, proxy, proxy.route.name

    async def __aenter__(self):
        self.http = aiohttp.ClientSession(self.url, cookie_jar=aiohttp.DummyCookieJar())
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    def post(self, *messages, path=CHAT, headers=None, **more):
        document = {"model": "m", "messages": messages, "stream": True} | more
        return self.http.post(path, json=document, headers=headers)

    async def send(self, *messages, **more) -> bytes:
        async with self.post(*messages, **more) as reply:
            body = await reply.read()
        await self._proxy.settled()
        return body

    async def settled(self):
        await self._proxy.settled()

    async def paused(self):
        """Wait for the work that the proxy does between requests."""
        await self.settled()
        await asyncio.gather(*(t for t in asyncio.all_tasks() if t.get_name().endswith("ahead")))

    async def report(self, session=""):
        await self._proxy.settled()
        async with Budget() as budget:
            return await budget.report(session)

    async def turns(self):
        return (await self.report()).sessions[0].turns
