"""The API and the commands read through `Ledger`. They use the store only to write, and for the process's health."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

SOURCES = sorted(file for part in ("api", "cli") for file in (ROOT / part).rglob("*.py"))

WRITING = {
    *("open", "open_to_prune", "close", "catch_up", "settle_backlog", "prune", "rebuild", "change_budget", "sign_out"),
    *("stored_prices.change", "stored_prices.check_before_creating"),
    *("stored_prices.replace_table", "stored_prices.is_update_due"),
}
HEALTH = {
    "name",
    "database.path",
    "database.lacks_its_file",
    "is_healthy",
    "is_stuck",
    "backlog",
    "set_aside_count",
    "counters.snapshot",
}
WAYS_TO_READ = {"reading", "streaming", "prune_extent", "groups", "Snapshot", "_store"}


@pytest.mark.parametrize("file", SOURCES, ids=lambda file: str(file.relative_to(ROOT)))
def test_only_the_ledger_reads(file):
    tree = ast.parse(file.read_text())
    of_stores = re.findall(r"(?<![\w.])(?:self\._?|state\.)?store\.(\w+(?:\.\w+)?)", ast.unparse(tree))
    assert set(of_stores) <= WRITING | HEALTH
    imported = {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    of_others = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    assert not WAYS_TO_READ & {*imported, *(node.attr for node in of_others if ast.unparse(node.value) != "self")}


def test_the_models_can_be_reached_from_the_package_alone():
    program = "import spanledger.ledger as ledger; print(ledger.models.RunSummary.__name__, 'Ledger' in dir(ledger))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "RunSummary True\n"
