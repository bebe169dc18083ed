"""Predicted savings against real ones, on llama.cpp's prompt cache.

Each workload runs with its faults and then without them, both times on a new server. The real saving is the
difference between the two bills, which are worked out from the server's own counts.
"""

import json
import multiprocessing
import random
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import Any

import openai

from benchmarks.figures import Figure, rounded
from benchmarks.llama_server import MODEL, ONE_TOOL_CALL_BIAS, Llama
from benchmarks.totals import check_equal
from benchmarks.workspace import Workspace
from spanledger.instrumentation import instrument, run, task
from spanledger.instrumentation._requests.exchange import forget_exchanges

# These are dollars per million tokens.
INPUT_RATE, CACHED_RATE, OUTPUT_RATE = 1.0, 0.1, 4.0
ANSWER_TOKENS = 8

Message = dict[str, Any]


class Fault(Enum):
    TIME_IN_SYSTEM = auto()
    ID_IN_SYSTEM = auto()
    SHUFFLED_TOOLS = auto()
    TIME_IN_FIRST_MESSAGE = auto()
    REPEATED_REQUEST = auto()
    REPEATED_TOOL_CALL = auto()


_CAUSES = {
    Fault.TIME_IN_SYSTEM: "system_changed",
    Fault.ID_IN_SYSTEM: "system_changed",
    Fault.SHUFFLED_TOOLS: "tools_changed",
    Fault.TIME_IN_FIRST_MESSAGE: "history_changed",
    Fault.REPEATED_REQUEST: "repeated_request",
    Fault.REPEATED_TOOL_CALL: "repeated_tool_call",
}


@dataclass(frozen=True)
class Workload:
    name: str
    faults: tuple[Fault, ...] = ()
    tasks: int = 2
    steps: int = 4
    at_once: int = 1
    streamed: bool = False


WORKLOADS = (
    Workload("a time at the start of the system text", (Fault.TIME_IN_SYSTEM,)),
    Workload("an id for each task in the system text, streamed", (Fault.ID_IN_SYSTEM,), 4, 2, streamed=True),
    Workload("tools in shuffled order", (Fault.SHUFFLED_TOOLS,)),
    Workload("a time in the first message, rendered at each step", (Fault.TIME_IN_FIRST_MESSAGE,), steps=5),
    Workload("a repeated request", (Fault.REPEATED_REQUEST,)),
    Workload("a repeated tool call", (Fault.REPEATED_TOOL_CALL,), steps=3),
    Workload("a time in the system text, and a repeated request", (Fault.TIME_IN_SYSTEM, Fault.REPEATED_REQUEST)),
    Workload("an id in the system text, and shuffled tools", (Fault.ID_IN_SYSTEM, Fault.SHUFFLED_TOOLS), 3, 2),
    Workload("a time in the system text, with four tasks at once", (Fault.TIME_IN_SYSTEM,), 4, 3, at_once=4),
)
ORDINARY_CHAT = Workload("an ordinary chat, streamed", tasks=3, streamed=True)


@dataclass(frozen=True)
class Outcome:
    """The cost is by the server's counts, and the rest is what the ledger says."""

    cost_usd: float
    predicted_saving_usd: float
    first_cause: str | None


def measure(workspace: Workspace) -> Iterator[Figure]:
    with workspace.scratch() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        llama = Llama.install(folder)

        def outcome_of(workload: Workload, *, mended: bool) -> Outcome:
            scaled = replace(workload, tasks=max(2, workload.at_once, workspace.scaled(workload.tasks)))
            with llama.serving(slots=workload.at_once) as url:
                return process.submit(_run, scaled, mended, url, folder).result(900)

        faultless, causes_named = {ORDINARY_CHAT.name: outcome_of(ORDINARY_CHAT, mended=True)}, 0
        for workload in WORKLOADS:
            faulty = outcome_of(workload, mended=False)
            faultless[workload.name] = outcome_of(workload, mended=True)
            causes_named += faulty.first_cause in [_CAUSES[fault] for fault in workload.faults]
            yield _error_of_prediction(workload, faulty, faultless[workload.name])
    name = "Workloads whose first finding names a planted cause"
    yield Figure(name, 100 * causes_named / len(WORKLOADS), "%", must=100, more_is_better=True)
    yield _false_findings(faultless)


def _error_of_prediction(workload: Workload, faulty: Outcome, mended: Outcome) -> Figure:
    predicted, real = faulty.predicted_saving_usd, faulty.cost_usd - mended.cost_usd
    detail = (
        f"{faulty.first_cause or 'no finding'}; predicted ${rounded(predicted)}, real ${rounded(real)}, "
        f"which is {real / faulty.cost_usd:.0%} of the cost"
    )
    name = f"Error of the predicted saving for {workload.name}"
    return Figure(name, abs(predicted / real - 1) * 100, "%", must=15, detail=detail)


def _false_findings(faultless: dict[str, Outcome]) -> Figure:
    shares = {name: 100 * one.predicted_saving_usd / one.cost_usd for name, one in faultless.items()}
    worst = max(shares, key=shares.__getitem__)
    detail = f"the worst of {len(shares)} runs"
    if shares[worst]:
        detail += f": {faultless[worst].first_cause} in that for {worst}"
    name = "Findings on mended and ordinary runs, as a share of the cost"
    return Figure(name, shares[worst], "%", must=3, detail=detail)


def _run(workload: Workload, mended: bool, url: str, folder: Path) -> Outcome:
    prices, run_id = folder / "prices.toml", uuid.uuid4().hex
    prices.write_text(
        f'[models."{MODEL}"]\ninput_mtok = {INPUT_RATE}\ncache_read_mtok = {CACHED_RATE}\noutput_mtok = {OUTPUT_RATE}\n'
    )
    tracing = instrument(database=folder / "ledger.db", prices=prices)
    forget_exchanges()  # the new server has seen none of the earlier runs' requests
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http_client) as client:
        agent = _SupportAgent(client, workload, mended)
        with run(run_id), ThreadPoolExecutor(workload.at_once) as threads:
            for ticket in [threads.submit(copy_context().run, agent.handle, one) for one in range(workload.tasks)]:
                ticket.result()
    uncached, cached, output = (
        sum(timings[count] for timings in agent.server_timings) for count in ("prompt_n", "cache_n", "predicted_n")
    )
    cost_usd = (uncached * INPUT_RATE + cached * CACHED_RATE + output * OUTPUT_RATE) / 1e6

    check_equal("flushed", tracing.flush(), True)
    summary, savings = tracing.ledger.run_summary(run_id), tracing.ledger.savings(run_id)
    tracing.shutdown()
    recorded = (summary.total_input_tokens, summary.cached_input_tokens, summary.total_output_tokens)
    check_equal("input, cached and output tokens", recorded, (uncached + cached, cached, output))
    for what, usd in (("spent", savings.cost_usd), ("examined", savings.examined_cost_usd)):
        check_equal(f"nano-dollars {what}", round(usd * 10**9), round(cost_usd * 10**9))
    return Outcome(cost_usd, float(savings.saving_usd), savings.findings[0].cause if savings.findings else None)


@dataclass
class _SupportAgent:
    """When it is mended, it still tells the model each time and id, but where that breaks no prefix."""

    client: openai.OpenAI
    workload: Workload
    mended: bool
    server_timings: list[dict[str, Any]] = field(default_factory=list)

    def handle(self, ticket: int) -> None:
        chance, history = random.Random(ticket), list[Message]()
        request_id, opened = uuid.UUID(int=chance.getrandbits(128), version=4), _now()
        with task():
            for step in range(self.workload.steps):
                text = _customer_message(random.Random(f"{ticket} {step}"))
                if self._has_mended(Fault.ID_IN_SYSTEM) and step == 0:
                    text = f"Request {request_id}.\n{text}"
                if self._has_mended(Fault.TIME_IN_SYSTEM):
                    text += f"\nIt is now {_now()}."
                history.append({"role": "user", "content": text})
                if self._looks_up_account(step):
                    history += self._look_up_account(self._messages(history, request_id, opened), ticket)
                messages, tools = self._messages(history, request_id, opened), self._tools(chance)
                answer = self._answer(messages, tools)
                if self._has(Fault.REPEATED_REQUEST) and step % 2:
                    self._answer(messages, tools)
                history.append({"role": "assistant", "content": answer})

    def _has(self, fault: Fault) -> bool:
        return fault in self.workload.faults and not self.mended

    def _has_mended(self, fault: Fault) -> bool:
        return fault in self.workload.faults and self.mended

    def _looks_up_account(self, step: int) -> bool:
        return self._has(Fault.REPEATED_TOOL_CALL) or (self._has_mended(Fault.REPEATED_TOOL_CALL) and step == 0)

    def _messages(self, history: list[Message], request_id: uuid.UUID, opened: str) -> list[Message]:
        system, first = _SYSTEM_TEXT, history[0]["content"]
        if self._has(Fault.TIME_IN_SYSTEM):
            system = f"It is now {_now()}.\n{system}"
        if self._has(Fault.ID_IN_SYSTEM):
            system = f"Request {request_id}.\n{system}"
        if Fault.TIME_IN_FIRST_MESSAGE in self.workload.faults:
            first = f"It is now {opened if self.mended else _now()}.\n{first}"
        return [{"role": "system", "content": system}, {"role": "user", "content": first}, *history[1:]]

    def _tools(self, chance: random.Random) -> list[dict[str, Any]]:
        if Fault.SHUFFLED_TOOLS in self.workload.faults:
            return _ORDER_TOOLS if self.mended else chance.sample(_ORDER_TOOLS, len(_ORDER_TOOLS))
        return [_ACCOUNT_TOOL] if Fault.REPEATED_TOOL_CALL in self.workload.faults else []

    def _answer(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        """Every answer has the same length, so that the two bills differ only by what was mended."""
        options: dict[str, Any] = {"max_tokens": ANSWER_TOKENS, "extra_body": {"ignore_eos": True}}
        if tools:
            options |= {"tools": tools, "tool_choice": "none"}
        if self.workload.streamed:
            chunks = list(self._create(messages, stream=True, stream_options={"include_usage": True}, **options))
            self.server_timings.append(chunks[-1].timings)
            return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        completion = self._create(messages, **options)
        self.server_timings.append(completion.timings)
        return completion.choices[0].message.content or ""

    def _look_up_account(self, messages: list[Message], ticket: int) -> list[Message]:
        """So small a model calls no tool by itself, so it is left no other answer."""
        completion = self._create(
            messages, tools=[_ACCOUNT_TOOL], tool_choice="required", logit_bias=ONE_TOOL_CALL_BIAS, max_tokens=64
        )
        self.server_timings.append(completion.timings)
        asked = completion.choices[0].message
        check_equal("forced tool calls", len(asked.tool_calls or ()), 1)
        chance = random.Random(ticket)
        account = json.dumps({"orders": [_order(chance) for _ in range(4)]})
        result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": account}
        return [asked.model_dump(exclude_none=True), result]

    def _create(self, messages: Any, **options: Any) -> Any:
        return self.client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **options)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _order(chance: random.Random) -> dict[str, Any]:
    return {"number": chance.randrange(10_000, 100_000), "item": chance.choice(_ITEMS), "days": chance.randint(2, 40)}


def _customer_message(chance: random.Random) -> str:
    order = _order(chance)
    return (
        f"Order {order['number']} was for a {order['item']}, and I paid for it {order['days']} days ago. "
        f"{' '.join(chance.sample(_COMPLAINTS, 3))} What can you do about it?"
    )


def _tool(name: str, description: str, **parameters: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", "properties": parameters, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_ITEMS = ("tent", "sleeping bag", "camping stove", "rain jacket", "head torch", "rucksack", "water filter")
_COMPLAINTS = (
    "The parcel was left out in the rain, and the box had split along one side.",
    "The colour is nothing like the one in the picture on your site.",
    "My card seems to have been charged twice for it.",
    "I need it for a trip that starts at the end of next week.",
    "The tracking page has said the same thing since the day after I ordered.",
    "One of the parts that the leaflet shows was not in the bag.",
    "I wrote to you about this before, and nobody answered.",
)
_SYSTEM_TEXT = (
    "You answer the customers of a shop that sells camping equipment. Be brief and polite, promise nothing that "
    "these rules do not allow, and hand the matter to a colleague if the customer asks for one.\n"
) + "\n".join(
    f"A {item} may be returned unused within {20 + 5 * rank} days. If it arrived damaged, ask for a photograph, "
    f"and then offer a new {item} or the money back. Its guarantee lasts {rank + 2} years, and does not cover wear."
    for rank, item in enumerate(_ITEMS)
)
_ORDER_TOOLS = [
    _tool(name, description, order={"type": "integer", "description": "The number of the order."})
    for name, description in {
        "track_parcel": "Says where the parcel of an order is, and when it should arrive.",
        "refund_order": "Pays the whole price of an order back to the card that was charged.",
        "replace_item": "Sends a new item at no charge, with a label for returning the old one.",
        "list_payments": "Lists every charge and refund that belongs to an order.",
        "ask_colleague": "Hands the conversation about an order to a person.",
    }.items()
]
_ACCOUNT_TOOL = _tool("read_account", "Reads a part of this customer's account.", part={"enum": ["orders"]})
