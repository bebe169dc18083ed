"""Order, batching, repeats and the incremental path change nothing."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanledger.ledger import Ledger
from spanledger.ledger.accounting.incremental import GrowingTrace
from spanledger.ledger.accounting.settle import settle
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.store import rows, settling
from spanledger.ledger.store.store import Store
from tests.support import corpus
from tests.support.spans import SDK, Span, agent, batch_of, chat, request, task, tool

PRICES = PriceBook()


def agent_trace(rng, steps, *, lone_spans=False):
    """Spans in the order they end, and the input tokens that were really billed."""
    root = rng.choice([agent, task])(start=0, end=10**6, more={"gen_ai.conversation.id": "s"})
    spans, billed, now = [], 0, 1

    def step(parent):
        nonlocal billed, now
        tokens, start = (rng.choice([100, 200]), 10), now
        billed, now = billed + tokens[0], now + 10
        node = Span("node", start, start + 9, parent=parent) if rng.random() < 0.5 else None
        said = f'[{{"role": "user", "parts": [{{"type": "text", "content": "{rng.randrange(3)}"}}]}}]'
        response_id = rng.choice([None, f"m{start}"])
        call = chat(node or parent, start + 1, start + 8, tokens, id=response_id, more={"gen_ai.input.messages": said})
        if rng.random() < 0.5:
            place = rng.choice([call, node or parent, *([None] if lone_spans else [])])
            spans.append(chat(place, start + 2, start + 7, tokens, id=response_id, scope=SDK))
        spans.extend(filter(None, [call, node]))
        return call

    for _ in range(steps):
        call = step(root)
        for _ in range(rng.randrange(3)):
            execution = tool(rng.choice([call, root]), now, now + 5, id=f"c{now}")
            now += 1
            if rng.random() < 0.2:
                delegate = agent(execution, now, now + 11, "helper")
                step(delegate)
                spans.append(delegate)
                execution.end = now + 2
            now = execution.end + 1
            spans.append(execution)
    return [*spans, root], billed


def facts_of(spans):
    return batch_of(request(*spans)).facts


def by_trace(facts):
    return [[fact for fact in facts if fact.trace_id == trace] for trace in dict.fromkeys(f.trace_id for f in facts)]


class Written:
    """What the store would hold after writing some settlements in turn."""

    def __init__(self, *settlements):
        self.tasks, self.calls, self.steps = {}, {}, {}
        for settlement in settlements:
            self.write(settlement)

    def write(self, settlement):
        before = self.calls, self.steps
        self.tasks, self.calls, self.steps = {}, {}, {}
        for one in settlement.tasks:
            tally, key = one.tally, one.task_id
            self.tasks[key] = (rows.task_row(0, 0, one), tally.subtotals, one.subagents, one.rounds)
            new_calls = [rows.call_row(0, index, call) for index, call in enumerate(tally.calls, tally.first_index)]
            self.calls[key] = before[0].get(key, [])[: tally.first_index] + new_calls
            self.steps[key] = before[1].get(key, [])[: tally.transcript.first_index] + tally.transcript.steps


@given(seed=st.integers(), data=st.data())
def test_order_and_repeats_do_not_change_the_bill(seed, data):
    spans, billed = agent_trace(random.Random(seed), 5, lone_spans=True)
    facts = facts_of(spans)
    delivered = data.draw(st.permutations(facts + facts))
    settled = settle(by_trace(facts), PRICES)
    assert [one.totals.input_tokens for one in settled.tasks] == [billed]
    assert vars(Written(settle(by_trace(delivered), PRICES))) == vars(Written(settled))


@pytest.mark.parametrize("case", corpus.CASES)
def test_order_and_repeats_do_not_change_a_captured_trace(case):
    facts = [fact for one in corpus.requests(case) for fact in batch_of(one).facts]
    expected = vars(Written(settle(by_trace(facts), PRICES)))
    for seed in range(5):
        delivered = random.Random(seed).sample(facts * 2, len(facts) * 2)
        assert vars(Written(settle(by_trace(delivered), PRICES))) == expected


@settings(max_examples=150)
@given(
    seed=st.integers(), disorder=st.sampled_from([0, 0, 3, 30]), root_first=st.booleans(), unsealed=st.integers(1, 8)
)
def test_the_incremental_path_equals_settle(seed, disorder, root_first, unsealed):
    rng = random.Random(seed)
    spans, _ = agent_trace(rng, 15)
    facts = facts_of(spans[-1:] + spans[:-1] if root_first else spans)
    facts = [fact for _, fact in sorted(enumerate(facts), key=lambda item: item[0] + rng.uniform(0, disorder))]
    growing, written, arrived = None, Written(), 0
    while arrived < len(facts):
        new = facts[max(arrived - rng.randrange(2), 0) : (arrived := arrived + rng.randint(1, 9))]
        if growing is None or not growing.add(new):
            growing = GrowingTrace(facts[:arrived], PRICES, unsealed=unsealed)
        written.write(growing.settle())
        assert vars(written) == vars(Written(settle([facts[:arrived]], PRICES)))


def test_a_trace_that_arrives_in_order_is_not_settled_from_its_start():
    facts = facts_of(agent_trace(random.Random(1), 600)[0])[:-1]
    growing = GrowingTrace(facts[:200], PRICES)
    growing.settle()
    for start in range(200, len(facts), 200):
        assert growing.add(facts[start : start + 200])
        (only,) = growing.settle().tasks
        assert len(only.tally.calls) < 400


@pytest.mark.parametrize("seed", range(4))
def test_batching_and_a_second_settler_do_not_change_stored_rows(seed, new_database, monkeypatch):
    monkeypatch.setattr(settling, "LONG_TRACE_SPANS", 20)
    rng = random.Random(seed)
    spans, billed = agent_trace(rng, 90, lone_spans=seed == 3)
    at_once, piecemeal = (Store(new_database()).open(create=True) for _ in range(2))
    other_process = Store(piecemeal.database.url)
    at_once.append(batch_of(request(*spans)))
    for start in range(0, len(spans), 23):
        piecemeal.append(batch_of(request(*spans[max(start - 2, 0) : start + 23])))
        (other_process if rng.random() < 0.2 else piecemeal).catch_up()

    def stored(store):
        ledger = Ledger(store)
        return [ledger.task(row.task_id) for row in ledger.run_usage("r").items], ledger.run_summary("r")

    assert stored(piecemeal) == stored(at_once)
    assert stored(piecemeal)[1].total_input_tokens == billed
    for store in (at_once, piecemeal, other_process):
        store.close()
