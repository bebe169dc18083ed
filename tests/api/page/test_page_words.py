"""The terminal calls each thing what the page calls it."""

import re
import sys

import pytest
from rich.console import Console
from rich.table import Table

from tests.api.page.sample import first_task
from tests.support.reviewed import refused, reviewed
from tests.support.spans import request, run_marker, task, tool
from tests.support.terminal import run_command

pytestmark = pytest.mark.programs

# Each command with its view, and the labels of things that the view shows without one, or does not show.
PAIRS = {
    "report monday": ("run=monday", {"Started", "Per task"}),
    "report --session talk": ("session=talk", {"Tool calls", "Spent on failures"}),
    "task {task}": (
        "task={task}",
        {"Subject", "Run", "Service", "Tags", "Trace", "Started", "Status", "Gaps and caveats"}
        | {"#", "Role", "Size", "Text", "Added", "Of it cached"},
    ),
    "find --run monday": ("tasks&where=run=monday", {"Id"}),
    "failures monday": ("failures&run=monday", {"Id", "Code"}),
    "tools monday": ("run=monday", {"Added"}),
    "usage --by tool": ("explore&group_by=tool&since=2026-12-01", set()),
    "compare monday tuesday": ("compare&a=monday&b=tuesday", set()),
}


@pytest.fixture
def printed(capfd, monkeypatch):
    """Runs a command, and gives the titles, headers and labels of its tables."""
    things, show = [], Console.print
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
    monkeypatch.setattr(Console, "print", lambda self, one, **how: (things.append(one), show(self, one, **how)))

    def labels(server, command):
        things.clear()
        assert run_command(capfd, monkeypatch, *command.split(), "--db", server.database).status == 0
        found = []
        for before, grid in zip([None, *things], things, strict=False):
            if isinstance(grid, Table):
                found += [before, *(column.header for column in grid.columns)] if grid.show_header else []
                found += grid.columns[0].cells if not grid.show_header or grid.columns[0].header == "Figure" else []
        # What begins otherwise is a dimension, a part of the line above, or a count.
        found = {plain(str(label)) for label in found if re.match(r"\s*[A-Z#]|p95", str(label))}
        assert len(found) > 4
        return {label for label in found if not label.startswith("Usage by")}

    return labels


def plain(label):
    """The terminal marks an estimate with a star and gives the zone in the header. The page does so in its own way."""
    return re.sub(r"\*$| \((estimate|UTC)\)$| of run .*", "", " ".join(label.split()))


def on_page(browser):
    labels = "h2, th, dt, td[data-title=Figure]"
    return set(map(plain, browser.run(f"return [...document.querySelectorAll('{labels}')].map((x) => x.textContent)")))


@pytest.mark.parametrize("command", PAIRS)
def test_reports(browser, show, site, printed, command):
    query, only_in_terminal = PAIRS[command]
    ids = {"task": first_task(site, "monday")["task_id"]}
    show(f"?{query.format(**ids)}")
    assert printed(site, command.format(**ids)) - on_page(browser) == only_in_terminal


def test_savings_and_budgets(browser, new_server, printed, capfd, monkeypatch):
    own = task()
    with new_server() as server:
        calls = reviewed(own, 10, (6_000, 100)), tool(own, 20, 30), reviewed(own, 40), refused(own, 60)
        server.send(request(own, *calls))
        run_command(capfd, monkeypatch, "budgets", "set", "--max-cost", 5, "--per", "day", "--db", server.database)
        pairs = {"savings --as-tier batch": "savings&as_tier=batch", "budgets show": "budgets"}
        for command, query in pairs.items():
            browser.open(f"{server.url}?{query}")
            assert printed(server, command) - on_page(browser) == set()


def test_statuses_and_roles(browser, show, site, capfd, monkeypatch, scratch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    task_id = first_task(site, "monday")["task_id"]
    show(f"?task={task_id}")
    steps = run_command(capfd, monkeypatch, "task", task_id, "--db", site.database).out.partition("\nTools")[0]
    assert re.findall(r"^\d+ +(\w+)", steps, re.MULTILINE) == browser.texts(".step-head > strong") != []

    scratch.send(request(run_marker("run_start", 0), run="words"))
    browser.open(f"{scratch.url}?run=words")
    report = run_command(capfd, monkeypatch, "report", "words", "--db", scratch.database)
    assert report.out.splitlines()[0] == f"Run words: {browser.text('.facts .status')}"
