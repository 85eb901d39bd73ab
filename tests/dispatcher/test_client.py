import asyncio
import contextvars
import functools
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic
import pytest

from tests.dispatcher.turns import bash, chat, read, statuses, step, steps, texts, write
from tests.shell.harness import until
from toolwave.client import (
    BlockingDispatcher,
    CancelToken,
    Context,
    Dispatcher,
    Reason,
    ToolwaveError,
    tool,
)


class Place(pydantic.BaseModel):
    city: str


async def test_the_schema_and_the_arguments_follow_the_signature(connect):
    @tool(reads="weather:{place.city}")
    def forecast(
        ctx: Context[str],
        place: Place,
        day: Annotated[date, pydantic.Field(description="Which day.")],
        unit: Literal["c", "f"] = "c",
    ) -> dict:
        """Tell the weather."""
        return {"for": ctx.value, "id": ctx.call_id, "in": place.city, "year": day.year, unit: 1}

    d = await connect(forecast)
    declared = d.tool_schemas("anthropic")[0]
    assert declared["description"] == "Tell the weather."
    assert list(declared["input_schema"]["properties"]) == ["place", "day", "unit"]
    assert declared["input_schema"]["required"] == ["place", "day"]

    good = {"place": {"city": "Oslo"}, "day": "2030-01-02"}
    turn = chat(
        ("forecast", good), ("forecast", good | {"unit": "k"}), ("forecast", good | {"ctx": 1})
    )
    result = await d.run_batch(turn=turn, context="ann")
    assert statuses(result) == ["ok", "invalid", "invalid"]
    assert texts(result)[0] == '{"for":"ann","id":"c0","in":"Oslo","year":2030,"c":1}'
    assert (await d.plan(turn=turn))[0].reads == ["weather:Oslo"]


async def test_only_an_arguments_type_must_exist_at_run_time(connect):
    if TYPE_CHECKING:
        from decimal import Decimal

        from toolwave import client

    def plain(ctx: Context[Decimal], place: Place) -> Decimal:
        return f"{ctx.value} {place.city}"

    def optional(place: Place, ctx: Context[Decimal] | None = None):
        return plain(ctx, place)

    def unimported(ctx: client.Context[Decimal], place: Place):
        return plain(ctx, place)

    def quoted(ctx: "Context[Decimal]", place: "Place"):  # noqa: UP037
        return plain(ctx, place)

    type Mine = Context[Decimal]
    type Anyones[T] = Context[T] | None

    def aliased(ctx: Mine, place: Place):
        return plain(ctx, place)

    def generic(ctx: Anyones[int], place: Place):
        return plain(ctx, place)

    def priced(price: Decimal): ...

    functions = plain, optional, unimported, quoted, aliased, generic
    turn = chat(*((each.__name__, {"place": {"city": "Oslo"}}) for each in functions))
    result = await (await connect(*functions)).run_batch(turn=turn, context=1)
    assert texts(result) == ["1 Oslo"] * 6
    with pytest.raises(ToolwaveError, match=r"'priced' cannot be registered.*Decimal"):
        await connect(priced)


async def test_a_model_can_never_supply_a_context(connect):
    class Mine(Context[str]): ...

    type Json = list[Json] | str

    def derived(ctx: Mine): ...
    def listed(ctx: list[Context[str]]): ...
    def twice(ctx: Context[str], again: Context[str]): ...
    def recursive(value: Json): ...

    await connect(recursive)
    for function in derived, listed, twice:
        with pytest.raises(ToolwaveError, match="would supply a Context"):
            await connect(function)


async def test_a_nested_batch_needs_approval_on_a_loop_with_eager_tasks(connect, folder):
    @tool(read_only=True)
    async def outer() -> str:
        return (await d.run_batch(steps=[step(write("a", "1"))])).calls[0].error_code

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    d = await connect(outer)
    result = await d.run_batch(turn=chat(("outer", {})), approve=lambda call: call.read_only)
    assert texts(result) == ["DENIED"]
    assert not list(folder.iterdir())


async def test_sync_tools_overlap_and_see_the_callers_variables(connect):
    meeting, who = threading.Barrier(50, timeout=30), contextvars.ContextVar("who")

    @tool(read_only=True)
    def meet() -> str:
        meeting.wait()
        return who.get()

    d = await connect(meet)
    who.set("me")
    assert texts(await d.run_batch(turn=chat(*[("meet", {})] * 50))) == ["me"] * 50


@pytest.mark.parametrize("error", [KeyError("k"), StopIteration(), SystemExit(1), TimeoutError()])
async def test_whatever_a_tool_raises_is_its_result_and_it_is_not_retried(connect, error):
    runs = []

    @tool(read_only=True)
    def fail() -> None:
        runs.append(1)
        raise error

    result = await (await connect(fail)).run_batch(turn=chat(("fail", {})))
    assert statuses(result) == ["failed"]
    assert type(error).__name__ in texts(result)[0]
    assert runs == [1]


async def test_approval_is_asked_only_of_calls_that_would_run(connect, folder):
    asked = []

    def approve(call):
        asked.append((call.id, call.read_only))
        return call.arguments.get("content") != "bad" or "the user said no"

    d = await connect()
    turn = chat(write("a", "bad"), write("a", "next"), write("b", "fine"), read("b"))
    result = await d.run_batch(turn=turn, approve=approve)
    assert statuses(result) == ["failed", "skipped", "ok", "ok"]
    assert "the user said no" in texts(result)[0]
    assert asked == [("c0", False), ("c2", False), ("c3", True)]
    assert [file.name for file in folder.iterdir()] == ["b"]


async def test_run_tools_is_no_way_round_approval(connect, folder):
    d = await connect()
    turn = chat(("run_tools", steps(write("a", "1"), bash("touch b"))))
    result = await d.run_batch(turn=turn, approve=lambda call: call.tool == "run_tools")
    assert texts(result)[0].count("Denied") == 2
    assert not list(folder.iterdir())


async def test_a_wait_for_approval_holds_no_slot_and_no_clock(connect, folder):
    @tool(writes="{name}", timeout_ms=500)
    async def touch(name: str) -> None:
        (folder / name).touch()

    async def approve(call):
        if call.id == "c0":
            await until((folder / "b").exists)
            await asyncio.sleep(0.6)
        return True

    d = await connect(touch)
    turn = chat(("touch", {"name": "a"}), ("touch", {"name": "b"}))
    assert (await d.run_batch(turn=turn, approve=approve, max_parallel=1)).ok


async def test_an_approver_that_breaks_denies(connect, folder):
    result = await (await connect()).run_batch(turn=chat(write("a", "1")), approve=lambda _: 1 / 0)
    assert result.calls[0].error_code == "DENIED"
    assert not list(folder.iterdir())


async def test_an_exclusive_tool_runs_alone_in_its_session_only(connect):
    inside, release = [], asyncio.Event()

    @tool
    async def ask_user_question(ctx: Context[str]) -> None:
        inside.append(ctx.value)
        await release.wait()

    d = await connect(ask_user_question)
    turn = chat(("ask_user_question", {}))
    names = ["one", "one again", "two"]
    batches = asyncio.gather(*(d.run_batch(turn=turn, session=n[:3], context=n) for n in names))
    await until(lambda: "two" in inside)
    assert inside == ["one", "two"]
    release.set()
    assert all(result.ok for result in await batches)


async def test_a_tool_may_run_a_batch_of_its_own(connect):
    @tool(exclusive=True, max_concurrent=1)
    async def recurse(depth: int) -> str:
        if not depth:
            return "bottom"
        result = await d.run_tools([step(("recurse", {"depth": depth - 1}))])
        return f"{result['via']} {result['steps'][0]['summary']}"

    d = await connect(recurse)
    result = await d.run_batch(turn=chat(("recurse", {"depth": 2})), session="s", max_parallel=1)
    assert texts(result) == ["nested nested bottom"]


async def test_a_token_that_is_already_cancelled_runs_nothing(connect, folder):
    cancel = CancelToken()
    cancel.cancel()
    result = await (await connect()).run_batch(turn=chat(write("a", "1")), cancel=cancel)
    assert (statuses(result), result.calls[0].started) == (["cancelled"], False)


async def test_opaque_tools_are_named_once(connect, caplog):
    @tool
    def undeclared() -> None: ...

    undeclared.name = f"undeclared_{id(connect)}"
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            await connect(undeclared, tool(lambda: None, name="declared", reads="x"))
    (said,) = caplog.messages
    assert f"run one at a time: {undeclared.name}." in said


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"writes": "file:{pth}"}, "none of its arguments: path"),
        ({"writes": "file:{path"}, "is no resource"),
        ({"writes": "x", "read_only": True}, "drop one"),
        ({"name": "run_tools"}, "rename it"),
        ({"name": "two words"}, "a name is"),
        ({"schema": {"type": "object", "required": 1}}, "not valid JSON Schema"),
        ({"schema": {"$ref": "elsewhere.json"}}, "not valid JSON Schema"),
    ],
)
async def test_a_bad_declaration_is_refused_at_once(connect, declared, words):
    def save(path: str) -> None: ...

    with pytest.raises(ToolwaveError, match=words) as refused:
        await connect(tool(save, **declared))
    assert refused.value.reason == Reason.INVALID_TOOL


async def test_a_closed_dispatcher_says_so():
    with pytest.raises(RuntimeError, match="not open"):
        await Dispatcher().run_turn(chat())


@pytest.mark.parametrize("remote", [False, True])
def test_the_blocking_client_serves_many_threads(start, remote):
    @tool(read_only=True)
    def double(ctx: Context[int]) -> int:
        return ctx.value * 2

    address = start("serve").address if remote else None
    with BlockingDispatcher(address, tools=[double]) as d, ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda n: d.run_turn(chat(("double", {})), context=n), range(100))
        assert [answer[1]["content"] for answer in answers] == [str(2 * n) for n in range(100)]
        assert d.run_tools([step(("double", {}))], context=4)["steps"][0]["structured"] == 8
        assert d.tool_schemas()[0]["function"]["name"] == "double"
        with pytest.raises(ToolwaveError, match="no steps"):
            d.run_tools([])


async def test_a_denial_drops_the_questions_that_it_makes_moot(connect):
    d, asked = await connect(), []
    for _ in range(20):
        batch = [step(write("a", "1")), step(write("b", "1"))]
        result = await d.run_batch(steps=batch, approve=lambda c: asked.append(c.arguments))
        assert statuses(result) == ["failed", "skipped"]
    assert asked == [write("a", "1")[1]] * 20


async def test_resources_nest_at_every_colon(connect):
    def use(table: str, key: str = "") -> None: ...

    put = tool(use, name="put", writes="db:{table}:{key}")
    d = await connect(put, tool(put, name="scan", reads="db:{table}", writes=()))
    plan = await d.plan(turn=chat(("put", {"table": "t", "key": "1"}), ("scan", {"table": "t"})))
    assert [call.wave for call in plan] == [0, 1]


async def test_the_model_sees_and_sets_nothing_that_is_bound(connect):
    def put(name: str, store: dict, secret: str, ctx: Context[str] | None = None) -> None:
        store[name] = (secret, ctx.value)

    store = {}
    d = await connect(tool(functools.partial(put, store=store, secret="s3"), writes="kv"))
    assert list(d.tool_schemas("anthropic")[0]["input_schema"]["properties"]) == ["name"]
    turn = chat(("put", {"name": "a"}), ("put", {"name": "b", "secret": "other"}))
    assert statuses(await d.run_batch(turn=turn, context="ann")) == ["ok", "invalid"]
    assert store == {"a": ("s3", "ann")}


async def test_a_cancel_reaches_the_batches_of_a_sync_tool(connect, folder):
    loop, seen = asyncio.get_running_loop(), []

    @tool
    def agent() -> None:
        for turn in (chat(bash("touch began; sleep 300"), write("a", "1")), chat(write("b", "1"))):
            run = asyncio.run_coroutine_threadsafe(d.run_batch(turn=turn), loop)
            seen.extend(statuses(run.result()))

    d, cancel = await connect(agent), CancelToken()
    running = asyncio.create_task(d.run_turn(chat(("agent", {})), cancel=cancel))
    await until((folder / "began").exists)
    cancel.cancel()
    await running
    assert seen == ["cancelled"] * 3


async def test_a_tool_that_outlives_its_connection_runs_nothing_unapproved(start, folder):
    loop, seen = asyncio.get_running_loop(), []
    began, go = threading.Event(), threading.Event()

    @tool
    def agent() -> None:
        began.set()
        go.wait()
        run = asyncio.run_coroutine_threadsafe(d.run_batch(turn=chat(write("a", "1"))), loop)
        seen.extend(statuses(run.result()))

    arguments = ("serve", "--workspace", folder, "--allow", "write")
    server = start(*arguments)
    async with Dispatcher(server.address, tools=[agent]) as d:
        turn = d.run_turn(chat(("agent", {})), approve=lambda call: call.tool == "agent")
        running = asyncio.create_task(turn)
        await until(began.is_set)
        server.process.kill()
        await running
        start(*arguments, listen=server.address)
        go.set()
        await until(lambda: seen)
    assert seen == ["cancelled"]


async def test_a_task_that_outlives_its_tool_inherits_nothing(connect):
    later, go = [], asyncio.Event()

    async def worker():
        await go.wait()
        return await d.run_batch(turn=chat(("who", {})), session="bob")

    @tool(read_only=True)
    async def who(ctx: Context[str]) -> str:
        later.append(None if later else asyncio.create_task(worker()))
        return f"{ctx.value} {ctx.session}"

    d = await connect(who)
    await d.run_turn(chat(("who", {})), context="ann", session="ann")
    go.set()
    assert texts(await later[0]) == ["None bob"]


async def test_a_frozen_server_cannot_hold_up_a_cancel(start, folder, monkeypatch):
    monkeypatch.setattr("toolwave.client.stream.CANCEL_PATIENCE_S", 0.2)
    server, cancel = start("serve", "--workspace", folder), CancelToken()
    async with Dispatcher(server.address) as d:
        server.process.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(0.05, cancel.cancel)
        assert statuses(await d.run_batch(turn=chat(read("a")), cancel=cancel)) == ["unknown"]


async def test_the_callers_options_reach_run_tools_in_a_turn(connect):
    d = await connect()
    alone = bash("mkdir lock && sleep 0.05 && rmdir lock")
    turn = chat(("run_tools", steps(*[alone] * 4, maxParallel=4)))
    assert (await d.run_batch(turn=turn, max_parallel=1)).ok


async def test_a_bad_option_runs_nothing(connect, folder):
    d = await connect()
    with pytest.raises(AttributeError):
        await d.run_turn(chat(write("a", "1")), cancel=asyncio.Event())
    assert statuses(await d.run_batch(turn=chat(read("a")))) == ["failed"]
