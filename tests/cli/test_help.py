"""Every command's help, at 80 columns."""

import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from spanledger.cli.main import app
from tests.support.terminal import run_command

ROOT = get_command(app)


def walk(path, command):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from walk((*path, name), subcommand)


COMMANDS = dict(walk((), ROOT))
each_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


@pytest.fixture
def help_of(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    return lambda *path: run_command(capfd, monkeypatch, *path, "--help").out


def parse(words):
    """Parses a command line without running it, and returns the command's path."""
    path = max((path for path in COMMANDS if tuple(words[: len(path)]) == path), key=len)
    assert not hasattr(COMMANDS[path], "commands"), words
    COMMANDS[path].make_context(path[-1], [word for word in words[len(path) :] if word != "--help"])
    return path


@each_command
def test_its_examples_can_be_pasted(help_of, path):
    examples = help_of(*path).partition("\nExamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, *words = shlex.split(example)
        assert (program, parse(words)[: len(path)]) == ("spanledger", path)


@each_command
def test_it_is_in_a_users_words(help_of, path):
    text = help_of(*path)
    assert not re.search(r"\[\[|[{}]|<[a-z]|x[<>]=|\[\]|\b(TEXT|INTEGER|FLOAT|None)\b|API's body", text)
    assert max(map(len, text.splitlines())) <= 80
    description = text.partition("\n\n")[2].partition("\nOptions:")[0]
    for one in COMMANDS[path].params:
        if one.param_type_name == "argument":
            assert all(re.search(rf"\b{word}\b", description) for word in re.findall(r"\w+", one.metavar))
        else:
            assert one.help.endswith(".")


@pytest.mark.parametrize("path", [path for path in COMMANDS if path], ids=" ".join)
def test_its_summary_is_whole_in_the_list_of_commands(help_of, path):
    summary = help_of(*path).split("\n\n")[1].strip()
    assert re.search(rf"^  {path[-1]} +{re.escape(summary)}$", help_of(*path[:-1]), re.MULTILINE)


def test_start_up_loads_no_large_library():
    script = "import sys, spanledger.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sqlalchemy", "pydantic", "rich.console", "fastapi", "opentelemetry"} & set(loaded)
