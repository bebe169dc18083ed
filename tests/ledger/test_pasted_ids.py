"""Ids that were pasted with white space around them, and ids that really have it."""

import pytest

from spanledger.ledger import NotFound
from tests.support.spans import chat, task

INPUTS = {"plain": 1, "both": 20, "both ": 300, "spaced ": 4000}


@pytest.fixture(autouse=True)
def named_alike(send):
    for name, tokens in INPUTS.items():
        own = task(session=name)
        send(own, chat(own, tokens=(tokens, 0)), run=name)


def test_an_exact_id_wins_and_otherwise_white_space_is_dropped(ledger):
    for pasted, tokens in {**INPUTS, "plain ": 1, "\tplain\n": 1, " both": 20}.items():
        found = [
            ledger.run_summary(pasted),
            *ledger.run_usage(pasted).items,
            ledger.session_usage(pasted).session,
            *ledger.session_usage(pasted).turns,
            ledger.usage(where=f"run={pasted}").total,
            *(ledger.compare("plain", pasted, kind=kind).b for kind in (None, "runs", "sessions")),
        ]
        assert [one.total_tokens for one in found] == [tokens] * 8, pasted
    task_id = ledger.run_usage("plain").items[0].task_id
    assert ledger.task(f"{task_id} ").task_id == task_id


def test_an_id_that_is_not_found_is_named_as_it_was_given(ledger):
    with pytest.raises(NotFound, match="'nothing '"):
        ledger.compare("plain", "nothing ")


def test_what_is_to_be_deleted_is_never_guessed(ledger):
    [only], hints = ledger.removal_filters("run=plain ")
    assert (only.allowed, hints) == ({"plain "}, ["Nothing has run=plain ."])
    with pytest.raises(NotFound):
        ledger.require_run("plain ")
