"""A backend that answers at once, so that all the time measured is a proxy's. Prints its port."""

import asyncio

from aiohttp import web

from tests.budget.backend import chunk, sse


async def answer(request: web.Request) -> web.StreamResponse:
    tokens = len(await request.read()) // 4
    timings = {"prompt_n": 20, "cache_n": tokens - 20, "prompt_ms": 20.0, "predicted_n": 1}
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(sse(chunk({"role": "assistant", "content": "TOKEN"})))
    await response.write(sse(chunk(finish="stop", timings=timings)) + b"data: [DONE]\n\n")
    return response


async def serve() -> None:
    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


asyncio.run(serve())
