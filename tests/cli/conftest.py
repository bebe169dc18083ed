import sys

import pytest

from tests.support.terminal import run_command


@pytest.fixture
def cli(database, capfd, monkeypatch):
    """Runs a command on the test's database."""
    monkeypatch.setenv("SPANLEDGER_DATABASE", database)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    return lambda *arguments: run_command(capfd, monkeypatch, *arguments)
