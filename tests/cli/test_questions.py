"""Asking in the terminal. The sums themselves are checked in tests/ledger/test_groupings.py."""

import csv
import io
import time

import pytest

from tests.support.spans import BASE_NS, chat, run_marker, task, tool

ODD = 'a=b, "c"'
DAY_MS = 86_400_000


def work(customer, days_ago, millions_in, *, environment="production", model="gpt-5-mini"):
    """gpt-5-mini costs $0.25 a million in."""
    at = (time.time_ns() - BASE_NS) // 10**6 - days_ago * DAY_MS
    where = {"resource": {"deployment.environment.name": environment}}
    root = task(f"{customer}.py", at, at + 100, more={"spanledger.tag.customer": customer}, **where)
    return root, chat(root, at + 1, at + 9, (millions_in * 10**6, 0), model=model, **where)


@pytest.fixture(autouse=True)
def traffic(send):
    send(*work("acme", 1, 4), *work("acme", 9, 8), *work("acme", 2, 12, environment="staging"), *work(ODD, 3, 2))
    send(*work("=1+1", 1, 1))


def costs(answer):
    return [(*item["keys"].values(), item["estimated_cost_usd"]) for item in answer["items"]]


def test_each_customer_last_week_by_model_in_production(cli):
    question = ("usage", "--by", "tag:customer", "--by", "model", "--where", "environment=production", "--since", "7d")
    answer = cli(*question, "--json").json
    assert costs(answer) == [("acme", "gpt-5-mini", 1), (ODD, "gpt-5-mini", 0.5), ("=1+1", "gpt-5-mini", 0.25)]
    assert (answer["dimensions"], answer["engine"]) == (["tag:customer", "model"], "sql")
    cut = cli(*question, "--top", 1, "--json").json
    assert (len(cut["items"]), cut["total"]["estimated_cost_usd"]) == (1, 1.75)
    assert ODD in cli(*question).out


def test_top_has_a_row_for_the_rest(cli):
    lines = [line.split() for line in cli("usage", "--by", "tag:customer", "--top", 1).out.splitlines()]
    assert [(line[0], line[-1]) for line in lines if line and line[-1].startswith("$")] == [
        ("acme", "$6.0000"),
        ("The", "$0.7500"),
        ("Total", "$6.7500"),
    ]


def test_a_csv_says_that_top_has_cut_it_and_that_a_run_is_open(cli, send):
    def of_all():
        [row] = csv.DictReader(io.StringIO(cli("usage", "--by", "tag:customer", "--top", 1, "--format", "csv").out))
        return int(row["all_groups_count"]), float(row["all_groups_cost_usd"]), row["all_groups_complete"]

    assert of_all() == (3, 6.75, "true")
    send(run_marker("run_start", 0))
    assert of_all() == (3, 6.75, "false")


@pytest.mark.parametrize("length", [512, 513, 3_000])
def test_a_long_subject_is_found_and_can_be_left_out(cli, send, length):
    send(root := task("s" * length, 0, 100), chat(root, 1, 9, (400_000, 0)))
    counts = [
        cli("find", "--where", f"subject{sign}{'s' * length}", "--json").json["task_count"] for sign in ("=", "!=")
    ]
    assert counts == [1, 5]


def test_find_takes_a_subject_and_a_month(cli):
    found = cli("find", "--where", "subject=acme.py", "--since", "2020-01", "--json").json
    assert sorted(row["estimated_cost_usd"] for row in found["items"]) == [1, 2, 3]
    assert "Did you mean 'acme.py'?" in cli("find", "--where", "subject=acme.pi").err


def test_find_ranks_tasks_by_the_calls_that_match(cli, send):
    root = task("mixed.py", 0, 100)
    send(root, chat(root, 1, 9, (400_000, 0)), chat(root, 11, 19, (8 * 10**6, 0), model="gpt-5"))  # $0.10 and $10
    asked = ("find", "--where", "model=gpt-5-mini", "--sort", "estimated_cost_usd", "--matching")
    rows = list(csv.DictReader(io.StringIO(cli(*asked, "--format", "csv").out)))
    assert [float(row["estimated_cost_usd"]) for row in rows] == [3, 2, 1, 0.5, 0.25, 0.1]
    *_, last, _, total = cli(*asked).out.splitlines()
    assert (last.split()[-2:], total) == (["$0.1000", "$10.1000"], "The calls that match cost $6.8500 in all.")


def test_csv_keeps_users_text_as_text(cli):
    rows = list(csv.DictReader(io.StringIO(cli("usage", "--by", "tag:customer", "--format", "csv").out)))
    assert {row["tag:customer"]: float(row["estimated_cost_usd"]) for row in rows} == {
        "acme": 6,
        ODD: 0.5,
        "'=1+1": 0.25,
    }


def test_from_a_figure_to_its_tasks_and_their_calls(cli):
    (found,) = cli("find", "--where", f"tag:customer={ODD}", "--json").json["items"]
    assert found["task_id"] in cli("find", "--where", f"tag:customer={ODD}").out
    assert [call["input_tokens"] for call in cli("task", found["task_id"], "--json").json["calls"]] == [2_000_000]
    assert "gpt-5-mini" in cli("task", found["task_id"]).out
    assert cli("task", "nothing").status == 2


def test_what_exists(cli):
    assert all(word in cli("dimensions").words for word in ("tag:customer", "staging", "model_family"))


def test_misspellings_name_the_nearest(cli):
    dimension, tag = cli("usage", "--by", "modle"), cli("usage", "--by", "tag:custmer")
    assert (dimension.status, tag.status) == (2, 0)
    assert "Did you mean model?" in dimension.err
    assert "Did you mean tag:customer?" in " ".join((tag.out + tag.err).split())
    assert "Did you mean 'production'?" in cli("usage", "--where", "environment=producton", "--json").json["hints"][0]


def test_a_comma_in_a_tags_name_makes_no_list(cli, send):
    send(chat(more={"spanledger.tag.size,model": "large"}))
    assert "large" in cli("usage", "--by", "tag:size,model").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("prune", "--yes", "--run", "r"), "No such option"),
        (("prune", "--yes", "--before", "1h", "--run=r"), "No such option"),
        (("prune", "--yes", "--where", "tag.customer!=acme"), "Did you mean tag:customer?"),
        (("erase", "--yes", "--where", "tag.customer=acme"), "Did you mean tag:customer?"),
        (("usage", "--group-by", "model"), "No such option"),
    ],
)
def test_a_wrong_spelling_is_refused_and_removes_nothing(cli, arguments, cause):
    before, result = cli("export").out, cli(*arguments)
    assert (result.status, cause in result.err) == (2, True)
    assert cli("export").out == before


def test_a_limit_for_cron(cli, send):
    week = ("usage", "--since", "7d", "--max-cost")
    assert [cli(*week, limit).status for limit in (4.75, 4.74)] == [0, 1]
    assert cli("usage", "--since", "1h", "--max-cost", 0).status == 0
    assert cli(*week, 100, "--where", "environment=producton").status == 1
    send(*work("acme", 1, 1, model="unheard-of"))
    assert [cli(*week, 100, *more).status for more in ((), ("--allow-incomplete",))] == [1, 0]


def test_over_http(server):
    answer = server.get(
        "/api/usage", group_by=["tag:customer", "environment"], where="tag:customer=acme", since="7d", _=1
    )
    assert costs(answer) == [("acme", "staging", 3), ("acme", "production", 1)]
    assert len(server.get("/api/tasks", where=["tag:customer!=acme"])["items"]) == 2
    download = server.http.get("/api/usage", params={"group_by": "environment", "format": "csv"})
    assert [row[0] for row in csv.reader(io.StringIO(download.content.decode("utf-8-sig")))][1:] == [
        "production",
        "staging",
    ]
    for route in ("usage?groupby=model", "tasks?wher=status=failed", "dimensions?top=1"):
        assert server.http.get(f"/api/{route}").status_code == 422
    assert "Did you mean group_by?" in server.http.get("/api/usage?groupby=model").json()["detail"]


@pytest.mark.parametrize("view", ["usage_rows", "usage_calls"])
def test_in_sql(store, view):
    query = f"SELECT SUM(estimated_cost_usd) FROM {view} WHERE tags ->> 'customer' = 'acme' AND user_id IS NULL"
    with store.reading(), store.database.reading() as connection:
        assert connection.exec_driver_sql(f"{query} AND service = 'shop' AND environment = 'production'").scalar() == 3


def test_a_table_by_tool_counts_its_calls(cli, send):
    root = task("a.py", 0, 100)
    send(root, tool(root, 1, 2, "search"), tool(root, 3, 4, "search"))
    rows = [line.split() for line in cli("usage", "--by", "tool").out.splitlines()]
    assert ["search", "1", "2", "0"] in [row[:4] for row in rows]
