"""Which program `ebbtide run` takes its words for, and on which Python."""

import os
import sys
import venv

import pytest

from ebbtide._base.console import Console
from ebbtide._commands.environments import install_command
from ebbtide._commands.program import command_for
from support import code, run_ebbtide


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory, with an environment that is not active."""
    venv.create(tmp_path / ".venv", symlinks=True)
    (tmp_path / "job.py").touch()
    monkeypatch.chdir(tmp_path)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


def activate(monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", os.path.abspath(".venv"))
    monkeypatch.setenv("PATH", os.path.abspath(".venv/bin"), prepend=os.pathsep)


def test_python_is_the_one_on_the_path(tmp_path, monkeypatch):
    activate(monkeypatch)
    outcome = run_ebbtide("python", *code("import sys; print(sys.prefix)")).succeeded()
    assert (outcome.stdout, outcome.stats["preloaded"]) == (f"{tmp_path}/.venv\n", True)


@pytest.mark.parametrize(
    ("word", "file", "is_command"),
    [
        ("sh", None, True),
        ("sh", "sh", False),
        ("sh", "sh/notes.txt", True),
        ("sh", "sh/__main__.py", False),
        (".venv/bin/python", None, True),
        ("./job.sh", "job.sh", True),
        ("./job.py", "job.py", False),
        ("./job", "job", False),
        ("missing.py", None, False),
    ],
)
def test_only_what_python_cannot_run_is_a_command(tmp_path, word, file, is_command):
    if file is not None:
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        path.write_text("#!/usr/bin/env other\n")
        path.chmod(0o755)
    expected = [word, "x"] if is_command else [sys.executable, word, "x"]
    assert command_for([word, "x"], Console()) == expected


def test_the_installer_is_the_one_that_the_environment_has():
    assert install_command(".venv/bin/python", "x") == ".venv/bin/python -m pip install x"
    with open(".venv/pyvenv.cfg", "a") as settings:
        print("uv = 0.9.0", file=settings)
    assert install_command(".venv/bin/python", "x") == "uv pip install --python .venv/bin/python x"


def test_another_active_environment_gets_one_line(monkeypatch, capfd):
    command_for(["job.py"], Console())
    assert capfd.readouterr().err == ""
    activate(monkeypatch)
    assert command_for(["job.py"], Console()) == [sys.executable, "job.py"]
    (line,) = capfd.readouterr().err.splitlines()
    assert line.endswith("for your packages, write python before job.py")
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    command_for(["job.py"], Console())
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("receipt", ["uv-receipt.toml", "pipx_metadata.json"])
def test_a_tool_points_to_the_projects_environment(tmp_path, monkeypatch, capfd, receipt):
    (tool := tmp_path / "tool").mkdir()
    (tool / receipt).touch()
    monkeypatch.setattr(sys, "prefix", str(tool))
    command_for(["-m", "job"], Console())
    assert "write .venv/bin/python before -m" in capfd.readouterr().err
