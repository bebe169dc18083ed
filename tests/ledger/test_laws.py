"""Order, batching, repeats and the incremental path change nothing, and the store gives what `settle` gives."""

import itertools
import random
from collections import defaultdict
from contextlib import closing
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, astuple, replace
from sqlalchemy import select

from spanledger.ledger import Ledger
from spanledger.ledger.accounting.incremental import GrowingTrace
from spanledger.ledger.accounting.settle import settle
from spanledger.ledger.facts import Usage
from spanledger.ledger.figures import FLAG_BITS
from spanledger.ledger.pricing.book import PriceBook
from spanledger.ledger.store import Store
from spanledger.ledger.store.db import schema
from spanledger.ledger.store.db.schema import rounds
from spanledger.ledger.store.rows import building
from spanledger.ledger.store.settle import transaction
from tests.support import corpus
from tests.support.spans import SDK, Span, agent, batch_of, chat, request, task, tool

PRICES = PriceBook()
SHORT_MINUTE_NS = 20 * 10**6  # so that these short traces have many subtotals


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


def batch_trace(rng, tasks):
    """Tasks, and agents outside any, side by side under one root. Spans in the order they end, and the billed input."""
    root = Span("batch", 0, 10**6, {"gen_ai.conversation.id": "s"})
    spans, billed = [], 0
    two_producers, inherits, with_agents = (rng.random() < share for share in (0.6, 0.5, 0.3))
    for number in range(tasks):
        now = number * 12 + 1
        is_task = not with_agents or rng.random() < 0.7
        owner = task(f"{number}.py", now, session="s", parent=root) if is_task else agent(root, now)
        stamps = {"spanledger.task.id": owner.attributes.get("spanledger.task.id") if inherits else None}
        for _ in range(rng.randrange(4)):
            tokens, response_id = (rng.randrange(1, 10**6), 10), rng.choice([None, f"m{number}-{now}"])
            call = chat(owner, now, now := now + rng.randint(5, 12), tokens, id=response_id, more=stamps)
            spans.append(call)
            billed += tokens[0]
            if rng.random() < 0.3:
                spans.append(Span("POST", call.start, call.start + 2, parent=call))
            if two_producers and rng.random() < 0.5:
                place = rng.choice([call, owner, *([root] if with_agents else [])])
                spans.append(chat(place, call.start + 1, call.end - 1, tokens, id=response_id, scope=SDK))
            for _ in range(rng.randrange(3)):
                execution = tool(rng.choice([call, owner]), now, now + rng.randint(3, 9), more=stamps)
                spans.append(execution)
                if rng.random() < 0.2:
                    delegate = agent(execution, now, execution.end, "helper")
                    spans += [chat(delegate, now + 1, now + 2, (7, 1)), delegate]
                    billed += 7
            now = max(now, spans[-1].end)
        owner.end = now + 10
        spans.append(owner)
    return [*sorted(spans, key=lambda span: span.end), root], billed


def tangled_trace(rng, size):
    """Spans of every kind, nested and overlapping at random. It has no bill."""
    root, spans, now = Span("root", 0, 10**6), [], 0
    scopes = rng.choice([["app"], ["app", SDK], ["app", SDK, "other"]])
    signs, signed = [{"tokens_in": 100, "tokens_out": 10}, {"llm.model": "gpt-5"}], rng.choice([0, 0, 0.5])
    for _ in range(size * 5):
        now += rng.choice([0, 1, 3, 8])
        parent, end = rng.choice([root, root, *spans[-rng.choice([1, 3, 6]) :]]), now + rng.choice([0, 1, 5, 12, 30])
        error, id = rng.choice([None] * 6 + ["timeout"]), rng.choice([None, None, f"id{now // 10}"])
        call = {"id": id, "scope": rng.choice(scopes), "error": error}
        kinds = [
            chat(parent, now, end, rng.choice([(100, 10), (200, 10), (None, None)]), **call),
            tool(parent, now, end, **call),
            agent(parent, now, end, "helper", more={"gen_ai.usage.input_tokens": rng.choice([None, 300])}),
            task("a.py", now, end + 10, parent=parent, session=rng.choice([None, "s"]), error=error),
            Span("lost", now, now, {"spanledger.marker": "dropped", "spanledger.dropped_spans": 2}, parent),
            Span("plain", now, end, parent=parent),
            Span("sign", now, end, rng.choice(signs), parent),
        ]
        spans += rng.choices(kinds, weights=[12, 6, 3, 4, 1, 4, signed])
    return [*sorted(spans, key=lambda span: span.end), root], None


SPELLINGS = ["claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "anthropic/claude-sonnet-4.5"]
CONSTANT_IDS = ["chatcmpl-123", "chatcmpl-0123456789abcdefghijklmn"]


def gateway_traffic(rng, count, *, in_one_trace=False, can_be_told=False):
    """Calls that a gateway, or a second instrumentor, may report again. Spans as they end, and the billed input.

    Unless they `can_be_told` apart, the calls may have one id and the same counts, and a gateway may miscount.
    """
    start = 10**6
    roots = [agent(None, start, start + 10**7) for _ in range(1 if in_one_trace else rng.choice([1, 3, count]))]
    spans, billed, now = [], 0, start
    constant = rng.choice(CONSTANT_IDS)
    services = ["shop"] if in_one_trace else ["shop", "gateway", "gateway"]
    for number in range(count):
        now += rng.choice([5, 50, 2000, 2000, 100_000, 400_000])
        unique = [f"msg_{rng.getrandbits(96):024x}", f"r{rng.getrandbits(30)}"]
        response_id = rng.choice([*unique, None, "None", *[constant] * (0 if can_be_told else 3)])
        tokens = (9000, 100) if not can_be_told and rng.random() < 0.4 else (9001 + number, 101 + number)
        scope, more, restated, extra = rng.choice(["app", SDK]), {}, tokens, 0
        if rng.random() < 0.4:
            more, restated = {"gen_ai.usage.cache_read.input_tokens": 5000}, (tokens[0] - 5000, tokens[1])
        elif scope == SDK and rng.random() < 0.5:
            more, extra = {"anthropic.usage.compaction.input_tokens": 700}, 700
            restated = (tokens[0] + extra, tokens[1])
        root, named = rng.choice(roots), {"provider": "anthropic", "id": response_id}
        spans.append(chat(root, now, now + 900, tokens, model=rng.choice(SPELLINGS), scope=scope, more=more, **named))
        billed += tokens[0] + extra
        if rng.random() < 0.3:
            spans.append(tool(root, now + 900, now + 950, id=rng.choice([None, f"call_{number}"])))
        for _ in range(rng.choice([0, 1, 1] if can_be_told else [0, 1, 1, 2])):
            service, its_scope = rng.choice(services), rng.choice(["gateway", "app"])
            skew, counts = rng.choice([0, 0, 3000, -3000, 90_000, -250_000]), rng.choice([tokens, restated])
            if can_be_told:
                is_own = (service, its_scope) == ("shop", scope)
                if is_own and response_id not in unique:
                    continue
                if is_own or response_id not in unique or (service == "shop" and response_id != unique[0]):
                    skew = 0
            elif rng.random() < 0.3:
                counts = rng.choice([(None, None), (4321, 100), (tokens[0], tokens[1] + 1)])
                named["id"] = rng.choice([response_id, None])
            parent = rng.choice([root, spans[-1], *[None] * (0 if in_one_trace else 3)])
            options = {"model": rng.choice(SPELLINGS), "scope": its_scope, "resource": {"service.name": service}}
            parent = root if parent and parent.name.startswith("execute_tool") else parent
            spans.append(chat(parent, now + 10 + skew, now + 890 + skew, counts, **options, **named))
    return [*sorted(spans, key=lambda span: span.end), *roots], billed


def own_gateway_trace(rng, count):
    return gateway_traffic(rng, count, in_one_trace=True)


def facts_of(spans):
    return batch_of(request(*spans)).facts


def with_what_the_meter_adds(facts, rng):
    """Estimates, tiers, threads and inferred tools, at random. Agents become our own, under which threads count."""
    for fact in facts:
        if (call := fact.model_call) and fact.role == "model":
            call.estimate, call.service_tier = rng.choice([None, Usage(300, 20)]), rng.choice([None, "batch"])
            call.thread = rng.choice([None, 1, 2])
        elif call := fact.tool_call:
            call.name, call.inferred = rng.choice(["search", "fetch"]), rng.random() < 0.3
        elif fact.role == "agent" and not fact.model_call:
            fact.origin = replace(fact.origin, scope="spanledger")
    return facts


def by_trace(facts):
    return [[fact for fact in facts if fact.trace_id == trace] for trace in dict.fromkeys(f.trace_id for f in facts)]


class Written:
    """What the store would hold after writing some settlements in turn."""

    def __init__(self, *settlements):
        self.tasks, self.calls, self.steps, self.claims = {}, {}, {}, {}
        self.subtotals, self.flags, self.rounds = {}, {}, {}
        for settlement in settlements:
            self.write(settlement)

    def write(self, settlement):
        before = self.calls, self.steps
        subtotals, flags, rounds = self.subtotals, self.flags, self.rounds
        standing = self.claims.keys() - settlement.withdrawn_claims.keys() if settlement.changes_only else ()
        assert settlement.claims.keys().isdisjoint(standing)
        self.claims = {held: self.claims[held] for held in standing} | settlement.claims
        changed = next(iter(settlement.changes_only.values()), self.tasks)
        self.tasks, self.calls, self.steps, self.subtotals, self.flags, self.rounds = (
            {key: value for key, value in table.items() if key not in changed}
            for table in (self.tasks, *before, subtotals, flags, rounds)
        )
        for one in settlement.tasks:
            tally, key = one.tally, one.task_id
            self.tasks[key] = (
                building.task_row(0, 0, one),
                tally.flag_details,
                one.subagents,
                building.tag_rows(0, one),
            )
            final = subtotals.get(key, [])[: tally.subtotals.first_index]
            self.subtotals[key] = final + building.subtotal_rows(0, one)
            final = [row for row in flags.get(key, []) if 0 <= row.position < tally.subtotals.first_index]
            self.flags[key] = sorted(final + building.flag_rows(0, one), key=astuple)
            self.rounds[key] = rounds.get(key, [])[: tally.first_round] + one.rounds
            new_calls = [
                building.call_row(0, index, call, one) for index, call in enumerate(tally.calls, tally.first_index)
            ]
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


@settings(max_examples=200)
@given(
    make=st.sampled_from([agent_trace, batch_trace, tangled_trace, own_gateway_trace]),
    seed=st.integers(),
    disorder=st.sampled_from([0, 0, 3, 30]),
    root_first=st.booleans(),
    provisional=st.integers(1, 12),
)
@patch("spanledger.ledger.accounting.tasks.subtotals.NS_PER_MINUTE", SHORT_MINUTE_NS)
def test_the_incremental_path_equals_settle(make, seed, disorder, root_first, provisional):
    rng = random.Random(seed)
    spans, _ = make(rng, 15)
    facts = facts_of(spans[-1:] + spans[:-1] if root_first else spans)
    facts = with_what_the_meter_adds(facts, rng) if seed % 2 else facts
    facts = [fact for _, fact in sorted(enumerate(facts), key=lambda item: item[0] + rng.uniform(0, disorder))]
    growing, written, arrived = None, Written(), 0
    while arrived < len(facts):
        new = facts[max(arrived - rng.randrange(2), 0) : (arrived := arrived + rng.randint(1, 9))]
        if growing is None or not growing.add(new):
            growing = GrowingTrace(facts[:arrived], PRICES, provisional=provisional)
        written.write(growing.settle())
        assert vars(written) == vars(Written(settle([facts[:arrived]], PRICES)))


@settings(max_examples=200)
@given(seed=st.integers())
def test_a_call_that_is_reported_twice_counts_once_or_is_flagged(seed):
    spans, billed = gateway_traffic(random.Random(seed), 4, can_be_told=True)
    calls = [
        call for one in settle(by_trace(facts_of(spans)), PRICES).tasks for call in one.tally.calls if call.model_call
    ]
    flagged = [call for call in calls if call.flags & FLAG_BITS["possible_duplicates"]]
    assert len(calls) - len(flagged) == 4
    assert flagged or sum(call.usage.input for call in calls) == billed


TABLES = (schema.tasks, schema.calls, schema.subtotals, schema.flags, schema.tags, schema.findings, schema.steps)


def without_keys(row):
    """The store numbers tasks and traces in the order they come."""
    return {name: value for name, value in row.items() if name not in ("id", "task", "trace")}


def rows_settled(facts):
    """By table and task."""
    rows = {table.name: {} for table in TABLES}
    for one in settle(by_trace(facts), PRICES).tasks:
        of_task = (
            [building.task_row(0, 0, one)],
            [building.call_row(0, index, call, one) for index, call in enumerate(one.tally.calls)],
            *(build(0, one) for build in (building.subtotal_rows, building.flag_rows)),
            *(build(0, one) for build in (building.tag_rows, building.finding_rows)),
            building.step_rows(0, one, defaultdict(int)),
        )
        for table, some in zip(TABLES, of_task, strict=True):
            rows[table.name][one.task_id] = sorted((without_keys(asdict(row)) for row in some), key=repr)
    return rows


def rows_stored(store):
    store.catch_up()
    with store.database.reading() as connection:
        ids = dict(connection.execute(select(schema.tasks.c.id, schema.tasks.c.task_id)).all())
        rows = {table.name: {task_id: [] for task_id in ids.values()} for table in TABLES}
        for table in TABLES:
            for row in connection.execute(select(table)).mappings():
                rows[table.name][ids[row.get("task", row.get("id"))]].append(without_keys(row))
    return {name: {key: sorted(some, key=repr) for key, some in by_task.items()} for name, by_task in rows.items()}


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(one, marks=pytest.mark.programs) for one in range(8, 30))])
def test_the_store_gives_what_settle_gives(seed, store, monkeypatch):
    monkeypatch.setattr(transaction, "LONG_TRACE_SPANS", 6)
    monkeypatch.setattr(transaction, "PROVISIONAL_SPANS", 3)
    rng = random.Random(seed)
    spans, _ = gateway_traffic(rng, 16, in_one_trace=rng.random() < 0.15)
    spans += rng.choice([agent_trace, batch_trace, tangled_trace])(rng, 4)[0]
    for span in rng.sample(spans, 6):
        span.attributes["spanledger.tag.customer"] = rng.choice(["acme", "globex"])
    spans = [span for span in spans if rng.random() < 0.95]
    if rng.random() < 0.5:
        rng.shuffle(spans)
    waiting = iter(spans + rng.sample(spans, rng.choice([0, 5])))
    largest, share_settled = rng.choice([1, 3, 20]), rng.choice([0.3, 1])
    with closing(Store(store.database.url)) as other_process:
        while batch := list(itertools.islice(waiting, rng.randint(1, largest))):
            store.append(batch_of(request(*batch)))
            if rng.random() < share_settled:
                rng.choice([store, store, store, other_process]).settle_backlog(unhurried=rng.random() < 0.3)
    assert rows_stored(store) == rows_settled(facts_of(spans))


def test_an_earlier_call_does_not_change_which_later_ones_merge():
    root = agent()
    outer = chat(root, 110, 120, (100, 10))
    middle = chat(outer, 111, 119, (None, None))
    rivals = [chat(root, 100, 130, tokens, scope=SDK) for tokens in [(100, 10), (200, 10)]]
    later = [outer, middle, chat(middle, 112, 118, (200, 10)), *rivals, root]

    def later_calls(earlier_tokens):
        (only,) = settle([facts_of([chat(root, 1, 2, earlier_tokens), *later])], PRICES).tasks
        return [{one.fact.span_id for one in call.sightings} for call in only.tally.calls[1:]]

    assert later_calls((100, 10)) == later_calls((200, 10))


def back_to_back(rng, count):
    root = agent(end=10**6)
    return [*(chat(root, start, start + 1) for start in range(count * 3)), root], None


def overlapping(rng, count):
    root = agent(end=10**6)
    return [*(chat(root, start, start + 20) for start in range(count * 3)), root], None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", [agent_trace, batch_trace, back_to_back, overlapping])
def test_a_trace_that_arrives_in_order_is_not_settled_from_its_start(make, seed):
    facts = facts_of(make(random.Random(seed), 600)[0])[:-1]
    growing = GrowingTrace(facts[:200], PRICES, provisional=64)
    growing.settle()
    for start in range(200, len(facts), 200):
        assert growing.add(facts[start : start + 200])
        tasks = growing.settle().tasks
        assert len(tasks) < 150 if make is batch_trace else len(tasks) == 1
        assert sum(len(one.tally.calls) for one in tasks) < 400


@pytest.mark.parametrize("seed", [3, pytest.param(0, marks=pytest.mark.programs)])
@pytest.mark.parametrize("make", [agent_trace, batch_trace])
def test_batching_and_a_second_settler_do_not_change_stored_rows(make, seed, new_database, monkeypatch):
    monkeypatch.setattr(transaction, "LONG_TRACE_SPANS", 20)
    monkeypatch.setattr(transaction, "PROVISIONAL_SPANS", 16)
    rng = random.Random(seed)
    spans, billed = make(rng, 90, **({"lone_spans": True} if (make, seed) == (agent_trace, 3) else {}))
    *spans, root = spans
    at_once, piecemeal = (Store(new_database(migrated=True)).open(create=True) for _ in range(2))
    other_process = Store(piecemeal.database.url)
    at_once.append(batch_of(request(*spans)))
    for start in range(0, len(spans), 23):
        piecemeal.append(batch_of(request(*spans[max(start - 2, 0) : start + 23])))
        (other_process if rng.random() < 0.2 else piecemeal).catch_up()

    def stored(store):
        ledger = Ledger(store)
        store.catch_up()
        with store.database.reading() as connection:
            live = select(rounds.c.task_id, rounds.c.round_index, rounds.c.span_ids).where(rounds.c.retracted == 0)
            feed = sorted(connection.execute(live))
        return ledger.run_summary("r"), [ledger.task(row.task_id) for row in ledger.run_usage("r").items], feed

    assert stored(piecemeal) == stored(at_once)
    for store in (at_once, piecemeal):
        store.append(batch_of(request(root)))
    assert stored(piecemeal) == stored(at_once)
    assert stored(piecemeal)[0].total_input_tokens == billed
    for store in (at_once, piecemeal, other_process):
        store.close()
