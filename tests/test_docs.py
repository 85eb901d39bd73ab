"""The examples in the README and the docs run, and their links lead somewhere."""

import ast
import asyncio
import json
import os
import re
import shlex
import sys
from pathlib import Path

import openai
import pytest
import typer

import toolwave.client
from tests.processes import ROOT
from tests.scripted_model import Call, ScriptedModel, results
from toolwave.cli.app import app
from toolwave.common.settings_sources import load_settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def each_block(language, wanted=""):
    blocks = [
        pytest.param(text, id=f"{page.stem} {n}")
        for page in PAGES
        for n, text in enumerate(re.findall(f"(?s)```{language}\n(.*?)```", page.read_text()))
        if re.search(wanted, text)
    ]
    assert blocks
    return pytest.mark.parametrize("text", blocks)


def script(seen):
    saves = b'"save"' in seen.body and not results(seen)
    return Call("save", {"path": "a.txt", "text": "hello"}) if saves else "Done."


@each_block("python")
async def test_python_runs(text, folder, monkeypatch):
    monkeypatch.chdir(folder)
    async with ScriptedModel(script) as model:
        for name, value in [
            ("OPENAI_BASE_URL", f"{model.url}/v1"),
            ("OPENAI_API_KEY", "k"),
            ("MODEL", "m"),
        ]:
            monkeypatch.setenv(name, value)
        if "This runs as it stands" in "".join(
            p.read_text() for p in PAGES if text in p.read_text()
        ):
            process = await asyncio.create_subprocess_exec(sys.executable, "-c", text)
            assert await process.wait() == 0
        else:
            async with openai.AsyncOpenAI() as llm:
                # What a fragment leaves to the program around it.
                around = {
                    "llm": llm,
                    "model": "m",
                    "messages": [{"role": "user", "content": "Go."}],
                }
                around |= {
                    "Path": Path,
                    "User": str,
                    "AsyncOpenAI": lambda: llm,
                    "save": lambda: None,
                }
                code = compile(text, "<docs>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if work := eval(code, vars(toolwave.client) | around):
                    await work
    assert bool(model.seen) == ("completions.create" in text)
    assert os.path.exists("a.txt") == ("run_turn" in text)


@each_block("sh", r"(?m)(^| )toolwave ")
def test_commands_parse(text):
    for line in text.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "toolwave" in words[:2]:
            command, words = typer.main.get_command(app), words[words.index("toolwave") + 1 :]
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            assert command.make_context("toolwave", words)


@each_block("toml", r"\[(routes|effects)\.")
def test_settings_load(text, tmp_path):
    (tmp_path / "toolwave.toml").write_text(text)
    settings = load_settings({}, tmp_path / "toolwave.toml")
    assert settings.routes or settings.effects


@each_block("json", '^{"steps"')
async def test_steps_are_valid(text, connect):
    assert None not in [call.wave for call in await (await connect()).plan(steps=json.loads(text))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
