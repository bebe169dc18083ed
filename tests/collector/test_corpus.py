"""Every captured trace gives its known bill, by each way in."""

import random
from urllib.parse import quote

import pytest

from spanledger.collector.importer import Importer
from tests.support import corpus


def test_the_corpus_is_whole():
    assert len(corpus.CASES) == 52


@pytest.mark.parametrize("case", corpus.CASES)
def test_imported(case, store, ledger):
    with corpus.spans_file(case).open("rb") as file:
        Importer(store, pytest.fail, run_id=case).read(case, file)
    corpus.assert_matches(ledger.run_summary(case), case)


@pytest.mark.parametrize("case", corpus.CASES)
@pytest.mark.programs
@pytest.mark.databases("postgresql")
def test_posted_one_span_at_a_time_shuffled_with_repeats(case, shared_server):
    shuffle = random.Random(case)
    requests = corpus.one_span_requests(case, run_id=case)
    requests += shuffle.sample(requests, len(requests) // 2)
    shuffle.shuffle(requests)
    for request in requests:
        assert shared_server.send(request) == {}
        shared_server.get("/api/runs", limit=1)  # settles each partial state, which must leave no trace
    corpus.assert_matches(shared_server.get(f"/api/runs/{quote(case)}/usage/summary"), case)
    assert "Could not" not in shared_server.log
