"""One suite for both stores, and the outputs that are kept in them."""

import asyncio
import contextlib
import sqlite3

import pytest
import valkey as valkey_client

from tests.dispatcher.turns import bash, chat
from toolwave.client import Dispatcher, ToolwaveError
from toolwave.common.settings_sources import load_settings
from toolwave.common.store import Record, Scoped, open_store
from toolwave.dispatcher.output.keeper import Keeper


@pytest.fixture
async def opened(each_store):
    async with contextlib.AsyncExitStack() as stack:

        def another():
            store = open_store(load_settings({}), "test")
            stack.push_async_callback(store.close)
            return store

        yield another


async def test_records_are_shared_replaced_and_kept_apart(opened):
    one, other = opened(), opened()
    await one.put(
        [
            Record("t", "a", b"1", 60),
            Record("t", "b é", b"\0\xff", 60),
            Record("t:b", " é", b"", 60),
        ]
    )
    await one.put([Record("t", "a", b"2", 60)])
    assert await other.get("t", ["a", "b é", "c"]) == {"a": b"2", "b é": b"\0\xff"}
    assert await other.get("t:b", [" é"]) == {" é": b""}
    assert await other.get("t", []) == {}
    assert await other.newest("t", 5) == [b"2", b"\0\xff"]
    assert await Scoped(other, "alice").newest("t", 5) == []


async def test_records_expire(opened):
    store = opened()
    await store.put([Record("t", "a", b"1", 0.05)])
    assert await store.claim(Record("c", "a", b"mine", 0.05), b"mine") is None
    await asyncio.sleep(0.1)
    assert await store.get("t", ["a"]) == {}
    assert await store.newest("t", 5) == []
    assert await store.claim(Record("c", "a", b"yours", 60), b"yours") is None


@pytest.mark.parametrize("limit", [{"keep": 2}, {"keep_bytes": 25}])
async def test_the_oldest_go_when_a_table_is_full(opened, limit):
    store = opened()
    await store.put([Record("other", "a", b"x" * 99, 60)])
    await store.put([Record("t", key, key.encode() * 10, 60, **limit) for key in "abcb"])
    await store.put([Record("t", "d", b"d" * 10, 60, **limit)])
    assert list(await store.get("t", list("abcd"))) == ["b", "d"]
    assert await store.get("other", ["a"])


async def test_one_of_many_claims_wins(opened):
    stores = [opened() for _ in range(8)]
    claims = [
        s.claim(Record("t", "k", b"%d-first" % n, 60), b"%d-" % n) for n, s in enumerate(stores)
    ]
    held = await asyncio.gather(*claims)
    assert held.count(None) == 1
    winner = b"%d-" % held.index(None)
    assert set(held) == {None, winner + b"first"}
    assert await stores[0].claim(Record("t", "k", winner + b"second", 60), winner) is None
    assert (
        await stores[0].claim(Record("t", "k", b"x", 60), winner + b"first") == winner + b"second"
    )


async def test_a_later_format_is_left_alone(opened, each_store, state_dir):
    await opened().put([Record("t", "a", b"1", 60)])
    if each_store == "sqlite":
        assert (state_dir / "test.sqlite3").stat().st_mode & 0o077 == 0
        with contextlib.closing(sqlite3.connect(state_dir / "test.sqlite3")) as db:
            db.execute("PRAGMA user_version = 99")
    else:
        with valkey_client.from_url(load_settings({}).valkey_url) as raw:
            assert raw.set("toolwave:test:1:t::a", b"\x631", get=True) == b"\x011"
    with pytest.raises(ToolwaveError, match="a later toolwave"):
        await opened().get("t", ["a"])


async def test_any_range_of_an_output_reads_back(opened, monkeypatch):
    monkeypatch.setattr("toolwave.dispatcher.output.keeper._CHUNK_CHARS", 3)
    [kept] = await Keeper(opened(), 100).keep("alice", ["ab😀défg"], 2)
    keeper = Keeper(opened(), 100)
    for start in range(9):
        for count in range(1, 9):
            expected = "ab😀défg"[start : start + count], 7
            assert await keeper.read("alice", kept.handle, start, count) == expected
    with pytest.raises(ToolwaveError, match="run the call again"):
        await keeper.read("bob", kept.handle, 0, 1)
    await keeper.keep("alice", ["x" * 66], 2)
    with pytest.raises(ToolwaveError, match="run the call again"):
        await keeper.read("alice", kept.handle, 0, 1)


async def test_a_broken_store_costs_only_the_handle(folder, state_dir):
    state_dir.write_text("a file, not a folder")
    async with Dispatcher(workspace=folder, allow="shell") as d:
        (call,) = (await d.run_batch(turn=chat(bash("seq 100000")))).calls
    assert (call.status, call.output_handle) == ("ok", None)
    assert "could not be kept" in call.text
    assert call.text.endswith("100000\n")
