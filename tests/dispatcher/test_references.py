"""`$from` between steps."""

import json

import pytest

from tests.dispatcher.turns import bash, chat, read, statuses, step, steps, texts, write
from toolwave.client import tool


def of(source, pointer=None):
    return {"$from": source} | ({} if pointer is None else {"pointer": pointer})


@tool(read_only=True)
async def find() -> dict:
    return {"items": [{"id": 7, "a/b~": None}], "name": "n.txt"}


@tool(read_only=True)
async def echo(value: object) -> str:
    return repr(value)


async def test_values_pass_whole_and_typed(connect, folder):
    (folder / "big").write_text(big := "é$(touch x)\r\n" * 50_000)
    d = await connect(find, echo)
    result = await d.run_batch(
        steps=steps(
            step(("find", {}), label="f"),
            ("echo", {"value": [of("f", "/items/0/id"), {"k": of(0, "/items/0/a~1b~0")}]}),
            read("big"),
            ("write", {"file_path": of("f", "/name"), "content": of(2)}),
            step(bash("cat > copy", stdin=of(2))),
            write("json", of("f")),
            ("echo", {"value": of("f")}),
        )
    )
    assert result.ok, texts(result)
    assert texts(result)[1] == "[7, {'k': None}]"
    assert texts(result)[6].startswith("{'items'")
    assert (folder / "n.txt").read_bytes() == (folder / "copy").read_bytes() == big.encode()
    assert json.loads((folder / "json").read_text())["name"] == "n.txt"
    assert not (folder / "x").exists()


async def test_an_unknown_path_is_ordered_as_any_file_and_a_known_one_as_itself(connect):
    d = await connect(find)
    plan = await d.plan(
        steps=steps(("find", {}), write("a", of(0)), ("read", {"file_path": of(0, "/name")}))
    )
    assert plan[1].writes[0].endswith("/workspace/a")
    assert (plan[2].reads, plan[2].wave) == (["file:*"], 2)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (("echo", {"value": of(0, "/items/1")}), "the list there has the length 1"),
        (("echo", {"value": of(0, "/nope")}), 'the keys there are ["items","name"]'),
        (("echo", {"value": of(0, "items")}), "no JSON pointer"),
        (("echo", {"value": of(1, "/a")}), "needs JSON"),
        (("echo", {"value": of("later")}), "not an earlier step"),
        (("echo", {"value": of(0) | {"path": "/a"}}), "no other key"),
        (("bash", {"command": of(1)}), "give it as `stdin`"),
        (("bash", of(0)), "not for all the arguments"),
        (("read", {"file_path": of(0, "/items")}), "with `$from` filled in"),
        (("read", {"file_path": of(1)}), "workspace"),
    ],
)
async def test_a_bad_reference_costs_only_its_step_and_its_dependents(connect, call, said):
    d = await connect(find, echo)
    batch = [
        step(("find", {})),
        step(bash("printf /etc/passwd")),
        step(call),
        step(("echo", {"value": 1}), after=2),
        step(bash("sleep 0.1"), after=[0, 1]),
        step(("echo", {"value": 2}), after=4),
    ]
    result = await d.run_batch(steps=batch)
    assert statuses(result) == ["ok", "ok", "invalid", "skipped", "ok", "ok"]
    assert texts(result)[2].startswith("ERROR: step[2]:")
    assert said in texts(result)[2]
    assert not result.calls[2].started


async def test_a_failed_source_skips_its_taker(connect):
    result = await (await connect()).run_batch(steps=steps(read("absent"), write("a", of(0))))
    assert statuses(result) == ["failed", "skipped"]


async def test_approval_sees_the_real_value(connect):
    asked = []

    async def approve(call):
        asked.append(call.arguments)
        return True

    d = await connect(find)
    inner = steps(("find", {}), write("a", of(0, "/name")), write("b", of(0, "/nope")))
    await d.run_turn(chat(("run_tools", inner)), approve=approve)
    assert asked == [{}, {"file_path": "a", "content": "n.txt"}]
