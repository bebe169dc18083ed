"""The command line, run in this process to spare its start-up."""

import json
import sys
from dataclasses import dataclass

import pytest

from spanledger.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """The output without its layout."""
        return " ".join(self.out.split())


def run_command(capfd, monkeypatch, *arguments):
    capfd.readouterr()
    monkeypatch.setattr(sys, "argv", ["spanledger", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        main()
    return Outcome(stop.value.code or 0, *capfd.readouterr())
