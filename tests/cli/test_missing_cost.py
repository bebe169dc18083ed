"""The size of a gap: beside each lower bound, as the margin of a comparison, and in gates."""

import json

import pytest

from tests.support.sized_gaps import estimated, spent
from tests.support.spans import chat, task

pytestmark = pytest.mark.databases("sqlite")


@pytest.fixture
def runs(send):
    """A costs $2.00 and lacks $0.10, and B costs $1.50 and lacks $0.05."""
    send(*spent("x", 1.5, 0.1), *spent("y", 0.5), run="a")
    send(*spent("x", 1), *spent("y", 0.5, 0.05, error="timed out", session="chat"), run="b")
    send(*spent("x", 1.52), run="whole")
    send(*spent("x", 1, 0.01), own := task("y"), chat(own, tokens=(None, None)), run="unsized")
    send(*spent("x", missing_usd=0.25), run="blind")


def lacking(result, *parts):
    return [part for part in parts if part not in result.words]


def test_the_size_stands_beside_each_lower_bound(runs, cli, ledger):
    assert not lacking(
        cli("report", "b"),
        "Cost ≥ $1.5000, and about $0.0500 is missing",
        "on failed and cancelled tasks, and about $0.0500 is missing",
        "Per task ≥ $0.7500 + ~$0.0250",
        "≥ $0.5000 + ~$0.0500",
    )
    of_y = "≥ $0.5000, and about $0.0500 is missing"
    assert of_y in cli("report", "--session", "chat").words
    assert not lacking(cli("task", ledger.tasks(where="session=chat").items[0].task_id), of_y, "ms ~$0.0500 cut_off")
    assert cli("failures", "b").words.count(f"Cost {of_y} Tokens ≥ 2,000,000") == 2  # the total, and its one reason
    assert "The total is ≥ $2.0000, and about $0.1000 is missing." in cli("usage", "--run", "a").words
    assert "Cost unknown, but about $0.2500 is missing" in cli("report", "blind").words
    assert "Cost ≥ $1.0000 Tokens" in cli("report", "unsized").words


def test_what_the_baseline_lacks_lowers_a_change_and_what_the_other_lacks_raises_it(runs, cli):
    found = json.loads(cli("compare", "a", "b", "--json").out)
    cost, tokens, *_ = found["changes"]
    assert (cost["change"], cost["bound"], tokens["margin"]) == (-0.5, "approximate", None)
    assert cost["margin"] == pytest.approx(
        {"low_usd": -0.6, "high_usd": -0.45, "low_pct": -100 * 0.6 / 2.1, "high_pct": -22.5}
    )
    margins = {one["subject"]: (one["margin"]["low_usd"], one["margin"]["high_usd"]) for one in found["subjects"]}
    assert margins == {"x": (-0.6, -0.5), "y": (0, 0.05)}
    assert not lacking(
        cli("compare", "a", "b"),
        "Cost ≥ $2.0000 ≥ $1.5000 ≈ -$0.5000 ≈ -25.0%",
        "with missing + ~$0.1000 + ~$0.0500 -$0.6000 to -$0.4500 -28.6% to -22.5%",
        "Its cost is ≥ $2.0000, and about $0.1000 is missing.",
    )


def test_the_verdict_names_a_direction_only_beyond_the_margin(runs, ledger):
    sides = [("a", "b"), ("whole", "a"), ("whole", "b"), ("a", "unsized")]
    assert [ledger.compare(*pair).verdict for pair in sides] == [
        "The known cost fell by 25.0%. With what is missing, about $0.1000 from A and $0.0500 from B, the cost fell by"
        " 22.5% to 28.6%.",
        "The known cost rose by 31.6%. With what is missing, about $0.1000 from B, the cost rose by 31.6% to 38.2%.",
        "The known cost fell by 1.3%, but that is within what is missing: about $0.0500 from B.",
        "The change in cost is unknown, since A and B are both incomplete.",
    ]


def test_a_change_in_cost_is_known_even_if_a_side_has_only_gaps(runs, send, cli, ledger):
    send(*spent("x", 1), *spent("y", missing_usd=0.05, error="timed out"), run="c")
    for pair in [("a", "blind"), ("blind", "b"), ("whole", "blind"), ("blind", "blind"), ("b", "c")]:
        found = ledger.compare(*pair)
        changes = [(one.change, one.bound) for one in found.changes if one.name.endswith("_usd")]
        changes += [(one.cost_change_usd, one.cost_bound) for one in (*found.parts, *found.subjects)]
        assert all(change is not None and bound != "unknown" for change, bound in changes), pair
        assert "unknown" not in found.verdict
    assert not lacking(cli("compare", "b", "c"), "y ≥ $0.5000 unknown ≈ -$0.5000", "-$0.5500 to -$0.4500")


@pytest.mark.parametrize(
    ("alias", "snapshot", "where", "missing_usd"),
    [
        ("gpt-5-mini", "gpt-5-mini-2025-08-07", ["model=gpt-5-mini-2025-08-07"], 0.25),
        ("gpt-5-mini", "gpt-5-mini-2025-08-07", ["model=gpt-5-mini-2025-08-07", "model!=gpt-5-mini"], 0),
        ("gpt-5", "gpt-5-mini-2025-08-07", ["model=gpt-5-mini-2025-08-07"], 0),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", ["model=gpt-4o-2024-08-06"], 0),
        ("claude-3-5-haiku-latest", "claude-3-5-haiku-20241022", ["model_family=claude-3-5-haiku"], 0.8),
    ],
)
def test_a_filter_on_a_snapshot_has_the_gaps_of_its_alias(send, cli, ledger, alias, snapshot, where, missing_usd):
    provider = "anthropic" if "claude" in alias else "openai"
    send(own := task("x"), chat(own, model=snapshot, provider=provider))
    send(own := task("y"), chat(own, model=alias, provider=provider, **estimated(1_000_000)))
    found = ledger.usage("model", where=where)
    assert found.total.missing_cost_usd == sum(one.missing_cost_usd for one in found.items) == missing_usd
    assert (
        ledger.tasks(where=where).task_count == len(list(ledger.export("calls", where=where))) == 1 + bool(missing_usd)
    )
    filters = [f"--where={one}" for one in where]
    assert cli("usage", *filters, "--max-cost", "1", "--max-missing", "5%").status == bool(missing_usd)
    assert cli("prune", *filters, "--yes").status == 0
    assert [one.subject_path for one in ledger.tasks().items] == ["y"]


def test_a_gate_judges_the_sum_within_the_share(runs, cli):
    for command, status, words in [
        ("report a --max-cost 2.10 --max-missing 5%", 0, "Gate passed."),
        ("report a --max-cost 2.09 --max-missing 5", 1, "cost about $2.1 (with the $0.1 that is missing), which is"),
        ("report a --max-cost 9 --max-missing 4.7%", 1, "4.77% of the whole. That is more than --max-missing 4.7%"),
        ("report a --max-cost 9", 1, "With --max-missing 5%, the gate would"),
        ("report a --max-missing 1%", 1, "(cut_off_calls: 1)"),
        ("report whole --max-missing 0", 0, "Gate passed."),
        ("report unsized --max-cost 9 --max-missing 100%", 1, "no size, so --max-missing 100% cannot"),
        ("report blind --max-cost 9 --max-missing 99%", 1, "100.00% of the whole"),
        ("report blind --max-cost 0.2 --max-missing 100%", 1, "cost about $0.25"),
        ("usage --run b --max-cost 1.55 --max-missing 5%", 0, "Gate passed."),
        ("usage --run b --max-cost 1.54 --max-missing 5%", 1, "over the limit"),
        ("compare whole b --max-increase 2% --max-missing 5%", 0, "Gate passed."),
        ("compare whole b --max-increase 1.9% --max-missing 5%", 1, "Cost rose by 1.97%"),
        ("compare b whole --max-increase 0% --max-missing 5%", 0, "Gate passed."),
        ("compare a b --max-increase 0% --max-missing 4%", 1, "Gate failed: 'a' is incomplete"),
    ]:
        result = cli(*command.split())
        assert (result.status, lacking(result, words)) == (status, []), command
    assert "With --max-missing" not in cli("report", "unsized", "--max-cost", "9").words


def test_a_bad_share_is_refused(cli):
    for options in (["lots"], ["-1%"], ["101%"], ["nan"], [""], ["5%", "--allow-incomplete"]):
        result = cli("report", "--max-missing", *options)
        assert (result.status, "--max-missing" in result.err) == (2, True)
