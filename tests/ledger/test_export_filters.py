"""`export` with the filters of `usage` and `tasks`."""

import pytest

from spanledger.ledger import BadInput
from tests.support.spans import agent, chat, task, tool

HOUR_MS = 3_600_000
STAGING = {"deployment.environment.name": "staging"}


@pytest.fixture
def people(send):
    """Each model call has its own number of input tokens, which the tests know it by."""
    ann = task("ann.py", end=2 * HOUR_MS, more={"user.id": "ann", "spanledger.tag.team": "red"})
    critic = agent(ann, name="critic")
    bob = task("bob.py", more={"user.id": "bob"})
    send(
        *(ann, critic, bob),
        chat(ann, tokens=(1, 1), model="gpt-5-mini-2025-08-07"),
        chat(critic, 50, 60, tokens=(2, 1), model="gpt-5"),
        chat(ann, HOUR_MS, HOUR_MS + 10, tokens=(4, 1), model="gpt-5", resource=STAGING),
        tool(ann),
        chat(bob, tokens=(8, 1), model="gpt-5-mini"),
        task("idle.py", more={"user.id": "ann"}),
    )


def test_filters_keep_whole_tasks_and_only_the_calls_that_match(people, ledger):
    expected = {
        "user=ann": ({"ann.py", "idle.py"}, [0, 1, 2, 4]),
        "tag:team=": ({"bob.py", "idle.py"}, [8]),
        "model=gpt-5": ({"ann.py"}, [2, 4]),
        "model!=gpt-5": ({"ann.py", "bob.py"}, [1, 8]),
        "model_family=gpt-5-mini": ({"ann.py", "bob.py"}, [1, 8]),
        "model_family!=gpt-5-mini": ({"ann.py"}, [2, 4]),
        "agent=critic": ({"ann.py"}, [2]),
        "environment=staging": ({"ann.py"}, [4]),
        "hour=2026-12-25T01:00Z": ({"ann.py"}, [4]),
        "user=nobody": (set(), []),
    }
    for where, (subjects, inputs) in expected.items():
        assert {row["subject_path"] for row in ledger.export(where=where)} == subjects, where
        assert sorted(call["input_tokens"] for call in ledger.export("calls", where=where)) == inputs, where
        assert (ledger.usage(where=where).total.total_input_tokens or 0) == sum(inputs), where


def test_a_misspelt_filter_exports_nothing(people, ledger):
    with pytest.raises(BadInput, match="Did you mean user"):
        next(ledger.export(where="usr=ann"))
