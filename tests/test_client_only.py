"""`toolwave-client` installs with no Rust, and works against a server."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.processes import ROOT

CLIENT = ROOT / "clients/python"
UV = Path(sys.executable).with_name("uv")

TURN = """
import sys
from toolwave.client import BlockingDispatcher, ToolError, tool

@tool(writes="file:{path}")
def save(path: str) -> str:
    if path == "full":
        raise ToolError("no room")
    return f"saved {path}"

calls = [
    {"id": f"c{n}", "function": {"name": "save", "arguments": {"path": path}}}
    for n, path in enumerate(["a", "full", "full"])
]
with BlockingDispatcher(*sys.argv[1:], tools=[save]) as dispatcher:
    for message in dispatcher.run_turn({"role": "assistant", "tool_calls": calls})[1:]:
        print(message["content"])
"""

GRAPH = '''
import sys
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from toolwave.adapters.langgraph import ordered

def save(size: int) -> str:
    """Save."""
    return "saved"

node = ordered(ToolNode([save]), {}, address=sys.argv[1] if sys.argv[1:] else None)
graph = StateGraph(MessagesState).add_node(node).set_entry_point("tools").compile()
calls = [{"id": f"c{n}", "name": "save", "args": {"size": n}} for n in [1, "wrong", 3]]
for message in graph.invoke({"messages": [AIMessage("", tool_calls=calls)]})["messages"][1:]:
    print(message.content.splitlines()[0])
'''


@pytest.mark.components
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("extra", "program"), [("", TURN), ("[langgraph]", GRAPH)], ids=["bare", "extra"]
)
def test_an_install_with_no_rust_runs_a_turn(tmp_path, start, extra, program):
    source, python = shutil.copytree(CLIENT, tmp_path / "source"), tmp_path / "venv/bin/python"

    def run(*command):
        env = os.environ | {"PATH": str(python.parent)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    for step in (
        ["venv", "--python", sys.executable, "venv"],
        ["pip", "install", "--python", python, f"{source}{extra}"],
    ):
        done = run(UV, *step)
        assert done.returncode == 0, done.stderr

    done = run(python, "-c", program, start("serve", "dispatcher").address)
    assert (done.returncode, done.stderr) == (0, "")
    saved, failed, skipped = done.stdout.splitlines()
    assert saved.startswith("saved")
    assert failed.startswith("Error")
    assert skipped.startswith("Error: Not executed:")

    assert run(python, "-c", program).stderr.endswith(
        "only the client is installed; give a server's address, or install all of toolwave\n"
    )


def test_the_two_distributions_agree():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, CLIENT)
    )
    assert set(client["dependencies"]) <= set(whole["dependencies"])
    for key in ("version", "requires-python", "optional-dependencies"):
        assert client[key] == whole[key]
