"""Whose each step is, and what each model step added to its conversation."""

import pytest

from tests.support.spans import agent, chat, task, tool


@pytest.fixture
def detail_of(send, ledger):
    def read(*spans):
        send(*spans, run="r")
        return ledger.task(ledger.run_usage("r").items[0].task_id)

    return read


def growth_of(detail):
    return {index: (one.since_step, one.added_tokens, one.source_step) for index, one in detail.step_growth.items()}


def test_two_runs_of_one_sub_agent_at_once_grow_apart(detail_of):
    lead = task()
    delegations = [tool(lead, start, 900, "delegate") for start in (1, 2)]
    first, second = (agent(one, 5, 800, "helper") for one in delegations)
    calls = [chat(one, at, at + 1, (tokens, 0)) for one, at, tokens in [(first, 10, 100), (second, 20, 5000)]]
    calls += [chat(one, at, at + 1, (tokens, 0)) for one, at, tokens in [(first, 30, 150), (second, 40, 5001)]]
    assert growth_of(detail_of(lead, *delegations, first, second, *calls)) == {
        2: (None, None, None),
        3: (None, None, None),
        4: (2, 50, None),
        5: (3, 1, None),
    }


def test_a_long_answer_a_trimmed_history_and_an_unknown_input_blame_no_tool(detail_of):
    own = task()
    tokens = [(100, 900), (1100, 1), (500, 1), (None, None), (9000, 1)]
    calls = [chat(own, 10 * n, 10 * n + 1, one) for n, one in enumerate(tokens)]
    assert growth_of(detail_of(own, *calls, tool(own, 5, 6), tool(own, 15, 16))) == {
        0: (None, None, None),
        2: (0, 1000, 0),
        4: (2, -600, None),
        5: (None, None, None),
        6: (None, None, None),
    }


def test_a_call_to_another_model_is_no_baseline(detail_of):
    own = task()
    title = chat(own, 30, 31, (50, 1), model="gpt-5-nano")
    detail = detail_of(own, chat(own, 10, 11, (1000, 1)), tool(own, 20, 21), title, chat(own, 40, 41, (4000, 1)))
    assert growth_of(detail)[3] == (0, 3000, 1)


def test_a_tool_under_a_name_that_calls_no_model_is_its_readers(detail_of):
    own = agent(name="general-purpose")
    detail = detail_of(own, chat(own), tool(own, more={"gen_ai.agent.name": "subagent"}))
    assert [(one.agent, one.call_index) for one in detail.step_owners.values()] == [
        ("general-purpose", 0),
        ("general-purpose", 1),
    ]


def test_a_conversation_goes_on_where_each_request_has_a_span_of_its_own(detail_of):
    own = task()
    turns = [agent(own, 100 * n, 100 * n + 90, "coder") for n in range(3)]
    calls = [chat(one, one.start + 1, one.start + 2, (1000 + one.start, 0)) for one in turns]
    tools = [tool(one, one.start + 10, one.start + 20) for one in turns[:2]]
    assert growth_of(detail_of(own, *turns, *calls, *tools)) == {0: (None, None, None), 2: (0, 100, 1), 4: (2, 100, 3)}
