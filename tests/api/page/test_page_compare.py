"""The comparison of runs that differ in their subjects and their gaps."""

import pytest
from selenium.webdriver import Keys

from tests.support.spans import chat, request, task

pytestmark = pytest.mark.programs

MINUS, DASH = "\N{MINUS SIGN}", "\N{EN DASH}"


def test_gaps_cuts_and_subjects_on_one_side_are_shown(browser, scratch):
    shared = [f"s{n}" for n in range(21)]
    sides = {
        "base": {**dict.fromkeys(shared, 8), "gone": 4, None: 4},
        "head": {**dict.fromkeys(shared, 4), "new": None, None: 8},
    }
    for run, millions in sides.items():
        tasks = {subject: task(subject) for subject in millions}
        calls = (chat(tasks[one], tokens=(n * 10**6, 0) if n else (None, None)) for one, n in millions.items())
        scratch.send(request(*tasks.values(), *calls, run=run))
    browser.open(f"{scratch.url}?compare&a=base&b=head")
    assert browser.text("#totals .verdict") == "Whether B costs more or less is unknown, since B is incomplete."
    cost, *_ = browser.rows("#totals", "A", "B", "Change", "Relative")
    assert cost == ("$44.0000", "≥ $23.0000", f"≥ {MINUS}$21.0000", f"≥ {MINUS}47.7%")
    assert browser.rows("#parts", "Part", "Change") == [
        ("Changed subjects (21)", f"{MINUS}$21.0000"),
        ("New subjects (1)", "unknown"),
        ("Removed subjects (1)", f"{MINUS}$1.0000"),
        ("Tasks without a subject", "+$1.0000"),
    ]
    assert browser.rows("#added", "Subject", "Cost in A", "Cost in B") == [("new", DASH, "unknown")]
    assert browser.rows("#removed", "Subject", "Cost in A", "Cost in B") == [("gone", "$1.0000", DASH)]
    assert "20 of 21" in browser.text("#subjects .pager")
    browser.follow("Show more")
    assert (len(browser.rows("#subjects", "Subject")), browser.texts(".pager")) == (21, [])
    assert browser.texts("#totals .facts li") == ["A: base", "B: head (incomplete; calls without usage: 1)"]
    browser.find("#totals .lack").click()
    assert browser.text(":target h2") == "Why B is incomplete"
    assert "reported no token counts" in browser.text(":target")
    assert browser.text("#gaps-A h2") == "Why the cost of A may be off"


@pytest.mark.parametrize("kind", ["run", "session"])
def test_subjects_lead_to_their_tasks(browser, scratch, kind):
    sides = {
        "a": [("once", 1), ("gone", 2), ("retried", 3)],
        "b": [("once", 40), *(("retried", n) for n in range(4, 11))],
    }
    for side, inputs in sides.items():
        tasks = [task(subject, n, **{kind: f"linked-{kind}-{side}"}) for subject, n in inputs]
        scratch.send(request(*tasks, *(chat(one, 50, 60, (one.start, 0)) for one in tasks), run=f"all-{kind}s"))
    browser.open(f"{scratch.url}?compare&a=linked-{kind}-a&b=linked-{kind}-b")
    assert browser.rows("#subjects", "Subject", "Tasks") == [
        ("retried", "in A in B: 1, 2, 3, 4, 5 and 2 more"),
        ("once", "in A in B"),
    ]
    for label, subject, tokens in [
        ("once", "once", 40),
        ("in A", "retried", 3),
        ("2", "retried", 9),
        ("gone", "gone", 2),
    ]:
        browser.follow(label)
        assert (browser.text("h1"), browser.figures()["Tokens"][0]) == (subject, str(tokens))
        browser.back()


def test_named_runs_are_offered_before_newer_chats_and_a_pasted_id_may_end_in_a_space(browser, scratch):
    later = 10**9
    scratch.send(request(task("x", later, later + 1), run="nightly"))
    scratch.send(request(*(task(None, later + n, later + 99, session=f"talk-{n}") for n in range(1, 41)), run=None))
    browser.open(f"{scratch.url}?compare")
    offered = browser.attributes("#ids option", "value")
    assert offered[0] == "nightly"
    assert "talk-40" in offered
    browser.find("[name=a]").send_keys("nightly ")
    browser.find("[name=b]").send_keys(" nightly")
    browser.submit(Keys.ENTER)
    assert browser.texts("#totals .facts li") == ["A: nightly", "B: nightly"]
