"""`POST /api/reconcile` on a real server."""

import pytest

from spanledger.api.routes import MAX_BODY_BYTES
from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing.recorded import SONNET, bill_of, billed, span_of
from tests.support.spans import request

BILL = bill_of(billed(SONNET), billed(SONNET, owner="lab"), billed(SONNET, day=1))
USAGE, COSTS = anthropic.console_usage(BILL).encode(), anthropic.console_costs(BILL).encode()


@pytest.fixture(scope="module")
def post(shared_server):
    shared_server.send(request(*map(span_of, BILL.of(owner="shop"))))
    return lambda **options: shared_server.http.post("/api/reconcile", **options)


def test_it_takes_the_files_of_a_form_or_one_as_the_body(post):
    found = post(files=[("files", ("tokens.csv", USAGE)), ("files", ("costs.csv", COSTS))]).json()
    assert (found["agrees"], found["billed_usd"], found["ledger_usd"]) == (False, 1.35, 0.9)
    assert [row["verdict"] for row in found["rows"]] == ["calls_missing", "match"]
    assert [file["name"] for file in found["files"]] == ["tokens.csv", "costs.csv"]
    assert post(content=COSTS, params={"workspace": "Shop"}).json()["agrees"]
    assert post(content=COSTS, params={"workspace": "Shop", "where": "run=other"}).json()["ledger_usd"] == 0


def test_a_refusal_names_its_cause(post):
    for options, status, cause in (
        ({"content": b"tea,rice\n"}, 422, "not an export"),
        ({"content": COSTS, "params": {"tolerance": "much"}}, 422, "percentage"),
        ({"files": {"files": COSTS}, "data": {"tolerance": "2%"}}, 422, "Options go in the query string"),
        ({"content": bytes(MAX_BODY_BYTES + 1)}, 413, "larger than 64 MiB"),
    ):
        answer = post(**options)
        assert (answer.status_code, cause in answer.json()["detail"]) == (status, True)
