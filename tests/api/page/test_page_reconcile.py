"""Dropping a provider's exports on the page."""

import json
import os
from decimal import Decimal

import pytest

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing.bill import days_from
from tests.support.billing.recorded import HAIKU, MINI, SMALL, SONNET, bill_of, billed, span_of
from tests.support.server import eventually
from tests.support.spans import request

pytestmark = pytest.mark.programs

WHOLE = [billed(SONNET), billed(SONNET, day=1), billed(HAIKU, day=2, share=Decimal("0.8"))]
WITHOUT_USAGE, OF_THE_LAB = billed(HAIKU, day=1), billed(SONNET, day=1, owner="lab")
BILL = bill_of(*WHOLE, WITHOUT_USAGE, OF_THE_LAB)

DROP = """
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File([arguments[1]], arguments[0]));
document.querySelector('h1').dispatchEvent(new DragEvent('drop', { dataTransfer, bubbles: true, cancelable: true }));
"""


@pytest.fixture
def view(browser, scratch):
    browser.open(scratch.url)
    browser.follow("Reconcile")


def shown(browser, words):
    eventually(lambda: words in browser.text("#result"))


def test_it_shows_both_sides_by_day_and_marks_the_differences(browser, scratch, view, tmp_path):
    scratch.send(request(*map(span_of, WHOLE), run="billed"))
    scratch.send(request(span_of(WITHOUT_USAGE, tokens=(None, None)), run="streamed"))
    (tmp_path / "tokens.csv").write_text(anthropic.console_usage(BILL), encoding="utf-8")
    browser.find("[type=file]").send_keys(str(tmp_path / "tokens.csv"))
    shown(browser, "the export has no costs")
    assert [browser.figures()[side][0] for side in ("Shortfall", "Excess")] == ["220,000", "0"]

    browser.run(DROP, "costs.csv", anthropic.console_costs(BILL))
    shown(browser, "differs from the bill in 3 of 4 rows")
    assert [value for value, _ in browser.figures().values()] == ["$1.6200", "$1.0500", "$0.6000", "$0.0300", "62.9%"]
    assert browser.attributes(".slot", "title") == [
        "2026-12-14: billed $0.4500, ledger $0.4500",
        "2026-12-15: billed $1.0500, ledger $0.4500; differs",
        "2026-12-16: billed $0.1200, ledger $0.1500; differs",
    ]
    assert browser.attributes(".slot.marked", "href") == ["#cause-1", "#cause-3"]
    assert browser.rows("#rows", "Verdict") == [("match",), ("known gap",), ("calls missing",), ("price differs",)]
    assert browser.attributes("#cause-2 a", "href") == ["?run=streamed"]
    assert "rounded too coarsely to prove a price" in browser.text("#cause-3")

    browser.find("summary").click()
    browser.find("[name=workspace]").send_keys("Shop\n")
    shown(browser, "in 2 of 4 rows")


def test_a_file_that_is_refused_can_be_removed_and_names_stay_text(browser, view):
    browser.run(DROP, "costs.csv", anthropic.console_costs(BILL).replace("Claude Haiku", "<img src=x>"))
    browser.run(DROP, "<b>notes.csv", "tea,rice\n")
    shown(browser, "<b>notes.csv is not an export that spanledger knows")
    browser.expect_refusals("422")
    browser.find("[aria-label='Remove <b>notes.csv']").click()
    shown(browser, "<img src=x> 4.5")
    assert browser.texts("main img") == []


def costs_of(bill, group_by=None):
    days = days_from(bill[0].day, (bill[-1].day - bill[0].day).days + 1)
    return json.dumps(openai.page(openai.buckets(bill, "costs", days, group_by)))


def choose(browser, path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    browser.find("[type=file]").send_keys(str(path))


def test_a_week_of_one_cause_gets_one_card_and_can_be_reconciled_again(browser, scratch, view):
    bill = bill_of(*(billed(MINI, day) for day in range(-14, -7) for _ in range(2)))
    scratch.send(request(*map(span_of, bill[::2]), run="half"))
    browser.run(DROP, "costs.json", costs_of(bill))
    shown(browser, "in 7 of 7 rows")
    assert browser.texts(".difference b") == [f"{MINI} (openai) · 7 days, shortfall $0.3150"]

    assert "narrow the export with Project, Workspace or Key's name or id." in browser.text(".difference")
    assert "--" not in browser.text(".difference")
    browser.find(".difference p button").click()
    assert browser.run("return document.activeElement.name") == "project"

    scratch.send(request(*map(span_of, bill[1::2]), run="the rest"))
    browser.find(".drop p button").click()
    shown(browser, "agrees with the bill")


def test_a_discount_on_several_days_gets_one_command(browser, scratch, view):
    bill = bill_of(*(billed(SMALL, day, share=Decimal("0.8")) for day in (-21, -20, -19)))
    scratch.send(request(*map(span_of, bill), run="discounted"))
    browser.run(DROP, "costs.json", costs_of(bill))
    shown(browser, "20% off the list")
    assert [line.partition(" --db")[0] for line in browser.find(".difference pre").text.splitlines()] == [
        f"spanledger prices set {SMALL} --provider openai --discount 20% --from 2026-11-23 --until 2026-11-26",
        "spanledger rebuild --since 2026-11-23",
    ]


def test_it_takes_several_filter_terms(browser, scratch, view):
    bill = bill_of(billed(MINI, -30))
    for run in ("wanted", "second", "third"):
        scratch.send(request(span_of(bill[0] if run == "wanted" else billed(MINI, -30)), run=run))
    browser.run(DROP, "costs.json", costs_of(bill))
    shown(browser, "narrow the ledger with Ledger filter")
    browser.find("summary").click()
    browser.find("[name=where]").send_keys("run!=second")
    browser.find("label:has([name=where]) + label [name=where]").send_keys("run!=third\n")
    shown(browser, "agrees with the bill")

    browser.open(f"{scratch.url}?reconcile&where=run!=second&where=run!=third")
    browser.run(DROP, "costs.json", costs_of(bill))
    shown(browser, "agrees with the bill")


def test_two_files_of_one_name_both_count_and_one_file_counts_once(browser, view, tmp_path):
    shop, labs = (
        costs_of(bill_of(billed(MINI, -40, owner=one)), ("line_item", "project_id")) for one in ("shop", "labs")
    )
    assert len(shop) == len(labs)
    choose(browser, tmp_path / "shop/costs.json", shop)
    choose(browser, tmp_path / "labs/costs.json", labs)
    shown(browser, "costs.json (2): OpenAI costs")
    choose(browser, tmp_path / "copy/costs.json", shop)
    browser.run(DROP, "idle.json", json.dumps(openai.page([])))
    shown(browser, "idle.json has no rows")
    assert browser.texts(".drop li") == ["costs.json Remove", "costs.json (2) Remove", "idle.json Remove"]
    assert browser.figures()["Billed"][0] == "$0.0900"


@pytest.mark.parametrize("is_deleted", [False, True], ids=["changed", "deleted"])
def test_a_file_that_is_no_longer_what_was_chosen_is_named(is_deleted, browser, view, tmp_path):
    path, later = tmp_path / "costs.json", costs_of(bill_of(billed(MINI, -40), billed(MINI, -40)))
    choose(browser, path, costs_of(bill_of(billed(MINI, -40))))
    shown(browser, "$0.0450")
    path.write_text(later)
    path.unlink() if is_deleted else os.utime(path, (0, 1_000_000))
    browser.find(".drop p button").click()
    shown(browser, "costs.json cannot be read. If it was changed, moved or deleted")
    choose(browser, path, later)
    shown(browser, "$0.0900")
    assert browser.texts(".drop li") == ["costs.json Remove"]


def test_a_dropped_folder_is_named(browser, view, tmp_path):
    (folder := tmp_path / "exports").mkdir()
    dragged = {"x": 200, "y": 200, "data": {"items": [], "files": [str(folder)], "dragOperationsMask": 1}}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.driver.execute_cdp_cmd("Input.dispatchDragEvent", {"type": step, **dragged})
    shown(browser, "exports is a folder")
