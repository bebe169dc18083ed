"""A tool call's thread and time, where the meter has numbered or inferred it, and the spend inside a tool."""

import pytest

from spanledger.ledger.store import PruneSelection
from tests.support.spans import agent, batch_of, chat, request, task, tool

pytestmark = pytest.mark.databases("sqlite")


def send_with(store, spans, **fields):
    """Each keyword is a field of a call, with pairs of a span and its value."""
    batch = batch_of(request(*spans))
    calls = {fact.span_id.hex(): fact.model_call or fact.tool_call for fact in batch.facts}
    for name, values in fields.items():
        for span, value in values:
            setattr(calls[span.span_id], name, value)
    store.append(batch)


def result_tokens(ledger):
    return {one.name: one.estimated_result_tokens for one in ledger.tools("r").items}


def test_two_agents_that_take_turns_in_a_task_keep_their_own_tools(store, ledger):
    root = task(scope="spanledger")
    ann, bo = (
        [chat(root, at, at + 5, (count, 10)) for at, count in steps]
        for steps in ([(10, 100), (50, 310)], [(30, 5000), (70, 5060)])
    )
    of_block, inferred = tool(root, 20, 25, "search"), tool(bo[0], 35, 70, "fetch")
    numbers = [*((one, 1) for one in ann), *((one, 2) for one in (*bo, inferred))]
    send_with(store, [root, *ann, *bo, of_block, inferred], thread=numbers)
    assert result_tokens(ledger) == {"search": 200, "fetch": 50}


def test_a_frameworks_agent_is_one_thread_whatever_the_meter_says(store, ledger):
    root = agent()
    first, second = chat(root, 10, 15, (100, 10)), chat(root, 30, 35, (310, 10))
    send_with(store, [root, first, tool(root, 20, 25), second], thread=[(first, 1), (second, 2)])
    assert result_tokens(ledger) == {"search": 200}


def test_a_span_that_timed_the_tool_outranks_an_inferred_one(store, ledger):
    root = task()
    step = chat(root)
    twin, alone = (tool(step, 20, 90, id=id, scope="meter") for id in ("call_1", "call_2"))
    send_with(store, [root, step, twin, alone, tool(root, 30, 34, id="call_1")], inferred=[(twin, True), (alone, True)])
    found = {call["tool_call_id"]: (call["inferred"], call["tool_latency_ms"]) for call in ledger.export("calls")}
    assert found == {None: (False, None), "call_1": (False, 4), "call_2": (True, 70)}


def test_spend_counts_under_the_nearest_tool_and_can_be_pruned_by_it(send, store, ledger):
    root, other = task(), task()
    outer = tool(root, 30, 90, "research")
    inner = tool(agent(outer), 50, 80, "summarise")
    inside = [chat(inner.parent, 35, 45, (200, 0)), chat(inner, 55, 60, (400, 0))]
    send(root, chat(root, tokens=(100, 0)), outer, inner.parent, inner, *inside, other, chat(other, tokens=(800, 0)))
    groups = {one.keys["tool"]: (one.total_tokens, one.tool_call_count) for one in ledger.usage("tool").items}
    assert groups == {None: (900, 0), "research": (200, 1), "summarise": (400, 1)}
    hints = ledger.usage(where=["tool=reserch", "tier=standart"]).hints
    assert [hint.rpartition(" ")[2] for hint in hints] == ["'research'?", "'standard'?"]
    store.prune(PruneSelection(where=ledger.removal_filters(["tool=summarise", "tier=standard"])[0]))
    assert ledger.usage().total.total_tokens == 800
