"""One task's steps, and what its tools' results cost."""

import pytest

from spanledger.ledger.dialects.producers import meter
from tests.support.spans import chat, task, tool

pytestmark = pytest.mark.databases("sqlite")


def loop(result_tokens):
    own = task()
    result = tool(own, more={"gen_ai.tool.call.result": "x" * 2_000})
    later = [chat(own, 50 * n, 50 * n + 10, (1_000 + 100 * n + result_tokens, 100)) for n in (1, 2)]
    return own, chat(own, tokens=(1_000, 100)), result, *later


def test_a_task_shows_its_steps_and_its_own_share_of_a_tools_cost(send, cli, ledger):
    send(*loop(500), *loop(9_000))
    task_id = ledger.tasks(sort="total_tokens").items[-1].task_id
    (search,) = ledger.task(task_id).tools
    assert (search.estimated_input_tokens, search.estimated_cost_usd) == (1_000, 0.00025)  # sent twice, at $0.25
    words = cli("task", task_id).words
    assert "1 Model gpt-5-mini 1,000 in, 100 out 2 Tool search 2,000 characters" in words
    assert "search 1 0 10 ms 10 ms 500 1,000 $0.000250" in words


def test_the_time_of_an_inferred_tool_call_is_an_upper_bound(send, cli, ledger):
    send(
        own := task(), chat(own), tool(own, more={meter.INFERRED: True}, scope=meter.SCOPE), tool(own, 50, 70, "timed")
    )
    words = cli("task", ledger.tasks().items[0].task_id).words
    assert "search answered ≤ 10 ms" in words
    for shown in (words, cli("tools").words):
        assert "search 1 0 ≤ 10 ms ≤ 10 ms" in shown
        assert "timed 1 0 20 ms 20 ms" in shown
