"""A proxy that only relays, with the libraries that toolwave uses. It prints its port."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web


async def serve(upstream: str) -> None:
    http = aiohttp.ClientSession(upstream)

    async def relay(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.content.read()
        async with http.post(request.path, data=body, headers=request.headers) as reply:
            out = web.StreamResponse(headers={"Content-Type": reply.content_type})
            await out.prepare(request)
            async for chunk in reply.content.iter_any():
                await out.write(chunk)
        return out

    runner = web.ServerRunner(web.Server(relay, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


uvloop.run(serve(sys.argv[1]))
