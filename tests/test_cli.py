import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from tests.dispatcher.turns import bash, chat, read, steps, write
from tests.processes import ROOT, TOOLWAVE, refusal, toolwave, wait_for

EXAMPLE = ROOT / "examples/batch.json"


def run(folder, batch, *flags, **options):
    return toolwave("run", "-", *flags, input=json.dumps(batch), cwd=folder, **options)


def test_the_example_shows_a_live_timeline_on_a_terminal(folder):
    ours, theirs = pty.openpty()
    command = [TOOLWAVE, "run", EXAMPLE]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "110", "LINES": "30"}
    with subprocess.Popen(command, cwd=folder, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 2**16):
                shown += data
        os.close(ours)
    assert process.returncode == 1
    for words in ("running", "█", "expected Bonjour", "7 ok, 1 failed, 1 skipped"):
        assert words in shown.decode()
    assert (folder / "greeting.txt").read_text() == "Hello, world!\n"


def test_the_python_example_runs():
    command = [sys.executable, ROOT / "examples/turn.py"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines[2].startswith("call_2 Error: Not executed")
    assert lines[3] == "call_3 80"


def test_json_is_the_result_or_the_messages(folder):
    done = run(folder, steps(write("a", "é")), "--json")
    assert (done.returncode, json.loads(done.stdout)["via"]) == (0, "execute")
    done = run(folder, chat(read("a"), read("b")), "--json")
    assert done.returncode == 1
    assert [m["role"] for m in json.loads(done.stdout)] == ["assistant", "tool", "tool"]


def test_plan_runs_nothing(folder):
    done = toolwave("plan", EXAMPLE, cwd=folder)
    assert done.returncode == 0
    assert "Wave 5" in done.stdout
    assert not list(folder.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(folder, tmp_path, encoding):
    text = json.dumps(steps(write("a", "é")), ensure_ascii=False, indent=2)
    (tmp_path / "batch.json").write_text(text, encoding, newline="\r\n")
    assert toolwave("run", tmp_path / "batch.json", cwd=folder).returncode == 0
    assert (folder / "a").read_text() == "é"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("steps: []", "must be JSON"),
        ('{"steps": [{"tool": "bash"},]}', "line 1, column 28"),
        ('{"steps": [{"tool": "ba', "cut off"),
        ('{"calls": []}', "no known format"),
        ('{"steps": []}', "no steps"),
        pytest.param(json.dumps(steps(*[write("a", "1")] * 33)), "limit is 32", id="many"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_bad_input_is_refused(folder, text, words):
    assert words in refusal(toolwave("run", "-", input=text, cwd=folder))
    assert not list(folder.iterdir())


def test_an_endless_or_missing_file_is_refused(folder):
    assert "64 MiB" in refusal(toolwave("run", "/dev/zero", cwd=folder))
    assert "cannot read absent.json" in refusal(toolwave("run", "absent.json", cwd=folder))


def test_paths_stay_in_the_workspace(folder):
    done = run(folder, steps(write("../out", "1"), bash("echo 1 > ../out")))
    assert done.returncode == 1
    assert "outside the workspace" in done.stdout
    assert not (folder.parent / "out").exists()


def test_run_on_a_server(start, folder):
    address = start("serve", "--workspace", folder, "--allow", "write").address
    wrong = os.environ | {"TOOLWAVE_TOKEN": "wrong"}
    batch = steps(write("a", "1"))
    assert "refused the token" in refusal(run(folder, batch, "--server", address, env=wrong))
    assert not list(folder.iterdir())
    assert run(folder.parent, batch, "--server", address).returncode == 0
    assert (folder / "a").exists()


def test_no_server(folder):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        assert "toolwave serve" in refusal(run(folder, steps(read("a")), "--server", address))


def test_ctrl_c_still_reports_every_call(folder, tmp_path):
    (tmp_path / "b.json").write_text(json.dumps(chat(bash("touch began; sleep 300"), read("a"))))
    command = [TOOLWAVE, "run", tmp_path / "b.json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        wait_for((folder / "began").exists)
        process.send_signal(signal.SIGINT)
        assert "2 cancelled" in process.stdout.read()
    assert process.returncode == 1


def test_output_cannot_drive_the_terminal(folder):
    assert r"\x1b]0;title\x07" in run(folder, steps(bash(r"printf '\033]0;title\007'"))).stdout


def test_help_and_version():
    assert toolwave("--version").stdout.startswith("toolwave 0.")
    for command in ("run", "plan", "serve"):
        assert command in toolwave("--help").stdout
        assert "--workspace" in toolwave(command, "--help").stdout
