"""`spanledger budgets`, and the same figures over HTTP."""

import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest
import time_machine
from prometheus_client.parser import text_string_to_metric_families

from tests.support.budgets import cents, set_budget
from tests.support.server import Server

EACH = ("--each", "tag:customer")
MONTHLY = ("--max-cost", "0.10", "--per", "month")


@time_machine.travel(datetime(2027, 1, 10, 12, tzinfo=UTC))
def test_setting_showing_and_removing(cli, send):
    send(cents(12, "acme"), cents(8, "bolt"), cents(3, "cove"))
    assert cli("budgets", "set", *EACH, *MONTHLY).words == (
        "The budget for each tag:customer is $0.1000 a month."
        " It is already spent for 1 balance, whose requests are now stopped."
    )
    cli("budgets", "set", "--where", "tag:customer=acme", "--max-cost", "$0.2", "--per", "month")
    assert (
        "It was $0.2000."
        in cli("budgets", "set", "--where", "tag:customer=acme", "--max-cost", "1", "--per", "Month").out
    )
    shown = cli("budgets", "show").words
    assert "tag:customer=bolt month $0.1000 $0.0800 $0.0200 80.0% 0 2027-02-01 tag:customer=cove" in shown
    assert "tag:customer=acme month $1.0000 $0.1200 $0.8800 12.0% 0 2027-02-01" in shown
    assert "Balances 2 to 2 of 3" in cli("budgets", "show", "--limit", 1, "--offset", 1).words
    assert cli("budgets", "show", "--where", "tag:customer=new", "--json").json["items"] == [
        {
            "name": "tag:customer=new",
            "dimension": "tag:customer",
            "value": "new",
            "per": "month",
            "max_cost_usd": 0.1,
            "spent_usd": 0,
            "remaining_usd": 0.1,
            "used_pct": 0,
            "resets_at": "2027-02-01T00:00:00Z",
            "stopped_requests": 0,
        }
    ]
    assert cli("budgets", "remove", *EACH).words == "Removed the budget of $0.1000 a month for each tag:customer."
    assert [one["value"] for one in cli("budgets", "show", "--json").json["items"]] == ["acme"]
    cli("budgets", "remove", "--where", "tag:customer=acme", "--per", "month")
    assert cli("budgets", "show").words.startswith("No budget applies.")


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*EACH, "--per", "month"), "needs a limit in dollars"),
        ((*EACH, "--max-cost", "5"), "needs --per day or --per month."),
        ((*EACH, "--max-cost", "5", "--per", "week"), "--per day or --per month, not 'week'"),
        *(((*EACH, "--per", "day", f"--max-cost={bad}"), "amount of dollars") for bad in ("-1", "nan", "five", "1,5")),
        ((*EACH, "--per", "day", "--max-cost", "1e12"), "$1,000,000,000 at most"),
        (("--each", "usr", *MONTHLY), "Did you mean user?"),
        (("--each", "session", *MONTHLY), "session cannot be used here"),
        (("--each", "tag:customer=acme", *MONTHLY), "For one value, use --where"),
        (("--each", "tag:" + "x" * 100, *MONTHLY), "96 characters at most"),
        *((("--where", bad, *MONTHLY), "names one value") for bad in ("user", "user=", "user= ", "user!=ann")),
        ((*EACH, "--where", "user=ann", *MONTHLY), "one --each or one --where"),
        ((*EACH, "--each", "user", *MONTHLY), "one --each or one --where"),
    ],
)
def test_a_bad_budget_names_its_cause_and_makes_no_ledger(arguments, cause, cli, database):
    refused = cli("budgets", "set", *arguments)
    assert (refused.status, cause in refused.err, Path(database).exists()) == (2, True, False), refused.err


@pytest.mark.databases("sqlite")
def test_a_misspelt_name_gets_a_hint(cli, send):
    send(cents(1))
    assert "Did you mean tag:customer?" in cli("budgets", "set", "--each", "customer", *MONTHLY).err
    assert "Did you mean 'acme'?" in cli("budgets", "set", "--where", "tag:customer=Acme", *MONTHLY).err
    assert cli("budgets", "set", "--where", "model=gpt-5-mini", *MONTHLY).err == ""
    hint = "No task has the tag 'custmer'. Did you mean tag:customer?\n"
    assert cli("budgets", "set", "--each", "tag:custmer", *MONTHLY).err == cli("budgets", "show").err == hint


@pytest.mark.databases("sqlite")
def test_removing_needs_one_budget_that_exists(cli, store):
    set_budget(store, 1, "day")
    set_budget(store, 9, "month")
    assert "Say which with --per" in cli("budgets", "remove").err
    assert "There is no budget for each tag:customer" in cli("budgets", "remove", *EACH).err
    assert len(cli("budgets", "show", "--json").json["budgets"]) == 2


@pytest.mark.databases("sqlite")
def test_an_erasure_says_that_a_budget_keeps_the_name(cli, store, send, database):
    set_budget(store, 1, where="tag:customer=acme")
    set_budget(store, 1, each="service")
    send(cents(1))
    plan = cli("erase", "--where", "tag:customer=acme", "--dry-run").words
    assert "This resets the budget per month on tag:customer: 1 balance" in plan
    assert f"`spanledger budgets remove --where tag:customer=NAME --per month --db {shlex.quote(database)}`" in plan
    assert "service" not in plan


@pytest.mark.programs
def test_the_api_and_the_metrics_give_the_same_to_a_reader_of_figures(cli, store, ledger, send, database):
    set_budget(store, 0.1, each="tag:customer")
    send(*(cents(count, f"customer-{count}") for count in range(1, 13)))
    with Server(database, env={"SPANLEDGER_FIGURES_TOKEN": "figures"}) as server:
        assert server.http.get("/api/budgets/feed").status_code == 401
        server.http.headers["Authorization"] = "Bearer figures"
        shown = cli("budgets", "show", "--json").json
        assert server.get("/api/budgets") == shown == ledger.budgets().model_dump(mode="json")
        (one,) = server.get("/api/budgets", where="tag:customer=customer-4")["items"]
        assert (one["remaining_usd"], shown["total"]) == (0.06, 12)
        assert server.http.get("/api/budgets", params={"where": "run=r"}).status_code == 422
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [one for family in families for one in family.samples if one.name.startswith("spanledger_budget_")]
    assert {one.name.removeprefix("spanledger_budget_"): one.value for one in samples} == {
        "highest_used_ratio": 1.2,
        "balances_nearly_spent": 5,
        "balances_spent": 3,
        "stopped_requests": 0,
    }
    assert [one.labels for one in samples] == [{"dimension": "tag:customer", "per": "month"}] * 4
