"""Random traffic over ten days, with a plain record of each call, and the sums that questions should give."""

import json
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from spanledger.ledger.dialects.producers import meter
from tests.support.spans import Span, chat, task, tool

START = datetime(2026, 12, 25, tzinfo=UTC)
OF_MODEL = ["model", "model_family", "provider", "tier"]
TIERS = {None: "standard", "default": "standard", "ON_DEMAND": "standard", "auto": "standard", "batch": "batch"}
TOOLS = ["search", "fetch"]
# With list prices in dollars per million tokens.
MODELS = [
    ("gpt-5-mini", "gpt-5-mini", "openai", "0.25", "2"),
    ("gpt-5-mini-2025-08-07", "gpt-5-mini", "openai", "0.25", "2"),
    ("claude-haiku-4-5-20251001", "claude-haiku-4-5", "anthropic", "1", "5"),
]
OF_TASK = {
    "run": ["nightly", "weekly"],
    "session": [None, "s1", "s2"],
    "user": [None, "ann", "bo"],
    "status": ["completed", "completed", "failed", "open", "skipped"],
    "tag:customer": [None, "acme", 'a=b, "c"', "o'neil!"],
    "tag:plan": [None, "free", "paid"],
}
OF_CALL = {
    "agent": ["planner", "writer"],
    "node": [None, "think", "act"],
    "service": ["shop", "mail"],
    "environment": [None, "production", "staging"],
}
DIMENSIONS = ["hour", "day", "month", *OF_MODEL, "tool", *OF_CALL, *OF_TASK]
PAYERS = {"user": "user.id", "tag:customer": "spanledger.tag.customer", "tag:plan": "spanledger.tag.plan"}
# How a request can go wrong: its error, and the gap that this leaves.
MISHAPS = {
    "refused": ("Error code: 429 - slow down", None),
    "timed out": ("Request timed out.", "cut_off_calls"),
    "silent": (None, "calls_without_usage"),
}


class Traffic:
    """`calls` has an entry for each call, and one for each task that made none. None in it is unknown."""

    def __init__(self, rng, tasks):
        self.calls, self._rng = [], rng
        spans = [span for number in range(tasks) for span in self._task(number)]
        late = set(rng.sample(range(len(spans)), len(spans) // 5))
        spans = [spans[index] for index in sorted(range(len(spans)), key=late.__contains__)]
        self.deliveries = [spans[at : at + 200] for at in range(0, len(spans), 200)]

    def _task(self, number):
        rng = self._rng
        filed = {name: rng.choice(values) for name, values in OF_TASK.items()}
        labels = {attribute: filed[name] for name, attribute in PAYERS.items()}
        labels["spanledger.task.status"] = "skipped" if filed["status"] == "skipped" else None
        at_ms = rng.randrange(9 * 86_400_000)
        error = "boom" if filed["status"] == "failed" else None
        root = task(f"{number}.py", at_ms, run=filed["run"], session=filed["session"], more=labels, error=error)
        # An open task's span has not arrived, so its calls say where they belong.
        is_open, inherited = filed["status"] == "open", {"spanledger.task.inherited": True}
        stamps = {**root.attributes, **inherited} if is_open else {}
        stamps.pop("gen_ai.operation.name", None)
        dropped = 0 if is_open else rng.choice([0, 0, 0, 0, 3])
        filed |= {"task": number, "task gaps": +Counter(open_tasks=is_open, dropped_spans=dropped)}
        spans, calls = [], []
        for _ in range(0 if filed["status"] == "skipped" else rng.randint(is_open, 5)):
            at_ms += rng.choice([2_000, 50_000, 3_000_000, 40_000_000])
            calls.append({**filed, **_dated(at_ms), "gaps": Counter(), "missing": 0, "tool": None})
            spans.append(self._call(root, at_ms, calls[-1], stamps))
            while calls[-1]["kind"] == "tool" and not is_open and rng.random() < 0.5:
                calls.append({**calls[-1], "gaps": Counter()})
                spans.append(self._call(spans[-1], at_ms, calls[-1], stamps, is_inside=True))
        nowhere = {**dict.fromkeys([*OF_MODEL, "tool", *OF_CALL]), "missing": 0, "service": "shop", "gaps": Counter()}
        if dropped and calls:
            lost = {"kind": "lost", "agent": "chat_agent", "tokens": None, "cost": None}
            calls.append({**filed, **nowhere, **_dated(at_ms), **lost})
        for name in PAYERS:
            if len(named := {call[name] for call in calls} - {None}) == 1:
                calls = [{**call, name: min(named)} for call in calls]
        if not calls:
            nothing = 0 if filed["status"] in ("skipped", "failed") and not dropped else None
            calls = [{**filed, **nowhere, **_dated(root.start), "kind": "task", "tokens": nothing, "cost": nothing}]
        if dropped:
            marker = {"spanledger.marker": "dropped", "spanledger.dropped_spans": dropped}
            spans.append(Span("spanledger.dropped", at_ms, at_ms, marker, root))
        self.calls += calls
        root.end = at_ms + 2_000
        return spans if is_open else [*spans, root]

    def _call(self, root, at_ms, call, stamps, is_inside=False):
        rng = self._rng
        call |= {} if is_inside else {name: rng.choice(values) for name, values in OF_CALL.items()}
        own = {name: rng.choice(OF_TASK[name][1:]) for name in PAYERS if rng.random() < 0.1}
        more = {**stamps, "gen_ai.agent.name": call["agent"], "langsmith.metadata.langgraph_node": call["node"]}
        more |= {PAYERS[name]: value for name, value in own.items()}
        call |= {**own, **dict.fromkeys(OF_MODEL), "kind": "tool", "tokens": 0, "cost": 0}
        resource = {"service.name": call["service"], "deployment.environment.name": call["environment"]}
        if rng.random() < 0.25:
            call["tool"] = rng.choice([name for name in TOOLS if name != call["tool"]])
            return tool(root, at_ms, at_ms + 100, call["tool"], more=more, resource=resource)
        model, family, provider, *rates = rng.choice(MODELS)
        more["spanledger.service_tier"] = tier = rng.choice(list(TIERS))
        rates = [Decimal(rate) / (2 if tier == "batch" else 1) for rate in rates]
        tokens, error, scope = (rng.randint(1, 900), rng.randint(1, 900)), None, {}
        cost = sum(count * rate for count, rate in zip(tokens, rates, strict=True)) / 10**6
        call |= {"kind": "answered", "tokens": sum(tokens), "cost": cost}
        if (fate := rng.choice([*MISHAPS, "unpriced", *["fine"] * 10])) == "unpriced":
            model = family = "unheard-of"
            call |= {"cost": None, "missing": None, "gaps": Counter(unpriced_calls=1)}
        elif fate in MISHAPS:
            estimate = json.dumps({"input": tokens[0], "output": tokens[1]})
            tokens, (error, gap) = (None, None), MISHAPS[fate]
            call |= {"kind": "failed" if error else "answered", **dict.fromkeys(["tokens", "cost"], None if gap else 0)}
            call |= {"gaps": Counter([gap] if gap else []), "missing": None if gap else 0}
            if rng.random() < 0.8:
                more |= {meter.ESTIMATE: estimate}
                scope, call["missing"] = {"scope": meter.SCOPE}, cost if gap else 0
        call |= {"model": model, "model_family": family, "provider": provider, "tier": TIERS[tier]}
        named = {"model": model, "provider": provider, **scope}
        return chat(root, at_ms, at_ms + 100, tokens, **named, more=more, resource=resource, error=error)


def _dated(at_ms):
    when = START + timedelta(milliseconds=at_ms)
    return {"when": when, "hour": f"{when:%Y-%m-%dT%H}:00Z", "day": f"{when:%Y-%m-%d}", "month": f"{when:%Y-%m}"}


def term(name, equals, value):
    return f"{name}{'=' if equals else '!='}{value or ''}"


def matches(call, filters, since, until):
    for name in {name for name, _, _ in filters}:
        allowed, excluded = (
            [value for one, equals, value in filters if (one, equals) == (name, side)] for side in (True, False)
        )
        if (
            call[name] in excluded
            or (allowed and call[name] not in allowed)
            or (name in OF_MODEL and not call["model"])
        ):
            return False
    return (since is None or call["when"] >= since) and (until is None or call["when"] < until)


def may_match(call, filters, since, until):
    """True for a gap that only its undated name keeps out, unless the filters exclude that name."""
    if not (call["gaps"] and call["model"] == "gpt-5-mini") or ("model", False, "gpt-5-mini") in filters:
        return False
    as_snapshot = {**call, "model": "gpt-5-mini-2025-08-07"}
    return matches(as_snapshot, filters, since, until) and not matches(call, filters, since, until)


def expected_groups(calls, dimensions):
    groups = defaultdict(list)
    for call in calls:
        groups[tuple(call[name] for name in dimensions)].append(call)
    return {keys: added_up(group) for keys, group in groups.items()}


def added_up(calls):
    of_tasks = {call["task"]: call["task gaps"] for call in calls if call["kind"] != "only a gap"}
    kinds = Counter(call["kind"] for call in calls)
    sizes = [call["missing"] for call in calls]
    return {
        "missing": None if None in sizes or any(of_tasks.values()) else sum(sizes),
        "tasks": len(of_tasks),
        **{kind: kinds[kind] for kind in ("answered", "failed", "tool")},
        **{name: _known(calls, name) for name in ("tokens", "cost")},
        "gaps": sum([*of_tasks.values(), *(call["gaps"] for call in calls)], Counter()),
    }


def _known(calls, name):
    """Zeros alone make a sum only if no call's figure is missing."""
    known = [call[name] for call in calls if call[name] is not None]
    return sum(known) or (0 if known and not any(call["gaps"] for call in calls) else None)


def minutes_ago(minutes):
    """As a time for hand-made spans."""
    return (datetime.now(UTC) - timedelta(minutes=minutes) - START) // timedelta(milliseconds=1)


def check_answer(ledger, calls, dimensions, filters=(), since=None, until=None):
    chosen = [call for call in calls if matches(call, filters, since, until)]
    chosen += [{**call, "kind": "only a gap"} for call in calls if may_match(call, filters, since, until)]
    asked = {"where": [term(*one) for one in filters], "since": since, "until": until}
    report = ledger.usage(dimensions, top=100_000, **asked)
    expected = expected_groups(chosen, dimensions)
    if set(dimensions) & set(OF_MODEL):
        expected = expected_groups([call for call in chosen if call["model"]], dimensions)
    assert {tuple(item.keys.values()): figures_of(item, item.task_count) for item in report.items} == expected
    whole = added_up(chosen)
    # A span that was lost may be of a call by any agent to any model.
    known_of_task = [one for one in filters if one[0] not in (*OF_MODEL, "agent", "node", "tool")]
    anyones = added_up([call for call in calls if matches(call, known_of_task, since, until)])
    whole["gaps"] |= +Counter(dropped_spans=anyones["gaps"]["dropped_spans"])
    whole["missing"] = None if whole["gaps"]["dropped_spans"] else whole["missing"]
    assert figures_of(report.total, whole["tasks"]) == whole
    _check_tasks(ledger.tasks(limit=30, sort="estimated_cost_usd", matching=True, **asked), chosen, whole)
    with_gaps = [part for part in expected_groups(chosen, ["task"]).values() if part["gaps"]]
    assert ledger.tasks(limit=1, matching=True, complete=False, **asked).task_count == len(with_gaps)
    return report


def _check_tasks(found, chosen, whole):
    parts = expected_groups(chosen, ["task"])
    assert (found.task_count, figures_of(found.total, whole["tasks"])) == (len(parts), whole)
    costs = [figures_of(row, 1)["cost"] or 0 for row in found.items]
    assert costs == sorted((part["cost"] or 0 for part in parts.values()), reverse=True)[: found.limit]
    for row in found.items:
        if row.subject_path:  # an open task has none yet
            part = parts[int(row.subject_path.removesuffix(".py")),]
            assert figures_of(row, part["tasks"]) == part


def figures_of(totals, task_count):
    cost, missing = totals["estimated_cost_usd"], totals["missing_cost_usd"]
    return {
        "missing": missing and round(Decimal(missing), 9),
        "tasks": task_count,
        "answered": totals["llm_step_count"],
        "failed": totals["failed_llm_step_count"],
        "tool": totals["tool_call_count"],
        "tokens": totals["total_tokens"],
        "cost": cost and round(Decimal(cost), 9),
        "gaps": +Counter(dict(totals["gaps"])),
    }
