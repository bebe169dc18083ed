"""`spanledger reconcile`."""

import shlex
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing.recorded import DAYS, SONNET, bill_of, billed, span_of

BILL = bill_of(*(billed(SONNET, day) for day in (0, 1, 1, 2)))


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "tokens.csv", tmp_path / "costs.csv"]
    for path, write in zip(paths, (anthropic.console_usage, anthropic.console_costs), strict=True):
        path.write_text(write(BILL), encoding="utf-8")
    return paths


def test_it_begins_with_the_totals_and_exits_by_whether_they_agree(cli, send, files):
    send(*map(span_of, [BILL[0], BILL[1], BILL[3]]))
    result = cli("reconcile", *files)
    assert result.status == 1
    assert result.words.startswith(
        "Billed $1.8000 Ledger $1.3500 Shortfall $0.4500 billed, and not in the ledger"
        " Excess $0.00 in the ledger, and not billed Accounted for 75.0% of the bill"
    )
    assert f"2026-12-15 anthropic {SONNET} 220,000 110,000 $0.9000 $0.4500 calls_missing" in result.words
    assert "output tokens 20,000 billed, 10,000 in the ledger" in result.words
    assert cli("reconcile", *files, "--tolerance", "50%").status == 0

    send(span_of(BILL[2]))
    result = cli("reconcile", *files, "--json")
    assert (result.status, result.json["agrees"], len(result.json["rows"])) == (0, True, 3)
    assert cli("reconcile", *files, "--all").out.count("match") == 3
    assert cli("reconcile", *files, "--where", "run!=r").status == 1


def test_a_discount_is_set_by_the_commands_that_it_prints(cli, send, files):
    bill = bill_of(*(billed(day=day, share=Decimal("0.8")) for day in range(3)))
    send(*map(span_of, bill))
    files[1].write_text(openai.json_download(openai.buckets(bill, "costs", DAYS)), encoding="utf-8")
    printed = [shlex.split(line) for line in cli("reconcile", files[1]).out.splitlines() if "  spanledger " in line]
    assert [cli(*words[1:]).status for words in printed] == [0, 0]
    assert cli("reconcile", files[1]).words.startswith("Billed $0.1080 Ledger $0.1080")


def test_bad_input_exits_with_2_and_one_line(cli, store, files):
    for arguments, cause in (
        ([], "Give the provider's export files"),
        ([__file__], "not an export that spanledger knows"),
        ([files[0].parent], "cannot be read"),
        ([*files, "--where", "colour=red"], "colour"),
    ):
        result = cli("reconcile", *arguments)
        assert (result.status, result.out, cause in result.err, result.err.count("\n")) == (2, "", True, 1)


def test_a_name_from_the_export_stays_text(cli, store, files):
    files[1].write_text(anthropic.console_costs(BILL).replace("Claude Sonnet", "[red]\x1b[2J"), encoding="utf-8")
    result = cli("reconcile", files[1])
    assert ("[red]" in result.out, "\x1b" in result.out) == (True, False)


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
def test_addresses_and_key_names_are_neither_shown_nor_stored(cli, store, database, files):
    costs = openai.buckets(bill_of(billed()), "costs", DAYS)
    files[0].write_text(openai.csv_download(openai.COST_HEADERS["2026-09"], costs), encoding="utf-8")
    shown = cli("reconcile", *files).out + cli("reconcile", *files, "--json").out
    stored = b"".join(path.read_bytes() for path in Path(database).parent.iterdir()).decode("latin-1")
    assert "calls_missing" in shown
    assert [private for private in (openai.EMAIL, "shop production") if private in shown + stored] == []
