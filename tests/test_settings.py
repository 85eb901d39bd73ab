import pytest

from toolwave.common.settings_sources import default_config_file, load_settings
from toolwave.wire.errors import ToolwaveError


@pytest.fixture
def config():
    default_config_file().parent.mkdir(parents=True)
    return default_config_file()


def test_flags_beat_variables_and_variables_beat_the_file(config, monkeypatch):
    config.write_text("max_steps = 1\nmax_parallel = 1\nstep-timeout-ms = 1\nwritable = ['out']")
    monkeypatch.setenv("TOOLWAVE_MAX_STEPS", "2")
    monkeypatch.setenv("TOOLWAVE_MAX_PARALLEL", "2")
    monkeypatch.setenv("TOOLWAVE_ALLOW", "write, web")
    settings = load_settings({"max_steps": "3"})
    assert (settings.max_steps, settings.max_parallel, settings.step_timeout_ms) == (3, 2, 1)
    assert settings.allow == ("write", "web")
    assert settings.writable == (config.parent.resolve() / "out",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_step = 1", "did you mean max_steps"),
        ("max_steps = -1", "max_steps in .* cannot be -1"),
        ("allow = ['root']", "allow in .* cannot be"),
        ("max_steps: 1", "not valid TOML.*line 1"),
        pytest.param("allow = " + "[" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_names_the_fault(config, text, words):
    config.write_text(text)
    with pytest.raises(ToolwaveError, match=words):
        load_settings({})


def test_settings_never_come_from_a_workspace(config, folder, monkeypatch):
    (folder / "toolwave.toml").write_text("unconfined = true")
    monkeypatch.chdir(folder)
    assert not load_settings({"workspace": folder}).unconfined
    config.write_text("unconfined = true")
    with pytest.raises(ToolwaveError, match="lies in the workspace"):
        load_settings({"workspace": config.parent})
