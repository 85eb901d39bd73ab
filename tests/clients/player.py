"""Plays one scenario with the Python client: player.py ADDRESS < scenario.json.

Each other client has a program that does the same. A scenario has one of `turn`, `steps`, `tasks`
and `stream` (a list of events), and may have `on_failure`, `call_timeout_ms`, `reconnect_s`,
`request_id`, `traceparent`, and `deny` (approve all calls but those with these ids). Its `tools`
have a `name`, and perhaps `reads`, `writes` and `exclusive`. They take any arguments, and act on
these in this order:

    log     append this to `runs`
    signal  print {"signal": VALUE} as a line, for the test to act on
    cancel  cancel the batch
    ms      wait so long, unless interrupted
    nested  run these steps on the same client, and return the first one's summary
    fail    fail with this message
    crash   throw or panic with this message
    repeat  return `text` so many times
    text    return this; the default is "done"

The last line printed is {"ok", "answer", "calls": [{"id", "status", "started", "text", "chars"}],
"runs"}, or {"error": REASON, "message"}.
"""

import asyncio
import json
import sys

from toolwave.client import CancelToken, Dispatcher, ToolError, ToolwaveError, tool


async def play(address, scenario):
    runs, token = [], CancelToken()

    async def act(log=None, signal=None, cancel=False, ms=0, nested=None, **rest):
        runs.extend([log] if log else [])
        if signal:
            print(json.dumps({"signal": signal}), flush=True)
        if cancel:
            token.cancel()
        await asyncio.sleep(ms / 1000)
        if nested:
            return (await d.run_tools(nested))["steps"][0]["summary"]
        if "fail" in rest:
            raise ToolError(rest["fail"])
        if "crash" in rest:
            raise RuntimeError(rest["crash"])
        return rest.get("text", "done") * rest.get("repeat", 1)

    async def approve(call):
        return call.id not in scenario["deny"]

    async def events():
        for event in scenario["stream"]:
            yield event

    tools = [tool(act, schema={"type": "object"}, **each) for each in scenario["tools"]]
    names = ("turn", "steps", "tasks", "on_failure", "call_timeout_ms", "request_id", "traceparent")
    options = {name: scenario[name] for name in names if name in scenario}
    options |= {"turn": events()} if "stream" in scenario else {}
    options |= {"approve": approve} if "deny" in scenario else {}
    try:
        async with Dispatcher(
            address, tools=tools, reconnect_s=scenario.get("reconnect_s", 30)
        ) as d:
            result = await d.run_batch(**options, cancel=token)
    except ToolwaveError as error:
        return {"error": error.reason, "message": error.message}
    fields = ("id", "status", "started", "text", "chars")
    calls = [{name: getattr(call, name) for name in fields} for call in result.calls]
    return {"ok": result.ok, "answer": result.answer, "calls": calls, "runs": runs}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(play(sys.argv[1], json.load(sys.stdin)))))
