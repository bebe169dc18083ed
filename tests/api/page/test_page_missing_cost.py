"""The size of a gap, beside a lower bound and as the margin of a comparison."""

import pytest

from tests.support.sized_gaps import spent
from tests.support.spans import request

pytestmark = pytest.mark.programs

MINUS = "\N{MINUS SIGN}"


def test_the_size_of_the_gaps_is_shown_in_a_run_a_task_and_a_comparison(browser, scratch):
    scratch.send(request(*spent("x", 1.5, 0.1), *spent("y", 0.5), run="sized-a"))
    scratch.send(request(*spent("x", 1.5), *spent("y", missing_usd=0.05, error="timed out"), run="sized-b"))
    browser.open(f"{scratch.url}?run=sized-a")
    assert browser.figures()["Cost"] == ("≥ $2.0000", "and about $0.1000 is missing")
    assert browser.rows("#tasks", "Task", "Cost") == [("x", "≥ $1.5000 + ~$0.1000"), ("y", "$0.5000")]
    browser.open(f"{scratch.url}?run=sized-b")
    assert browser.figures()["Spent on failures"][1].startswith("but about $0.0500 is missing; ")
    assert browser.rows("#reasons", "Cost") == [("~$0.0500",)]
    browser.follow("y")
    assert browser.figures()["Cost"] == ("unknown", "but about $0.0500 is missing")
    assert browser.rows("#calls", "Cost") == [("~$0.0500",)]
    browser.open(f"{scratch.url}?compare&a=sized-a&b=sized-b")
    assert browser.rows("#totals", "A", "B", "Change", "Relative")[0] == (
        "≥ $2.0000 + ~$0.1000",
        "≥ $1.5000 + ~$0.0500",
        f"≈ {MINUS}$0.5000 {MINUS}$0.6000 to {MINUS}$0.4500",
        f"≈ {MINUS}25.0% {MINUS}28.6% to {MINUS}22.5%",
    )
