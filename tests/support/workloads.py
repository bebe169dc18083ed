"""Applications to run against the caching provider, and the faults that can be planted in them.

A `Workload` follows best practice as it stands. `workload.having(FAULTS[name])` is the same work with a fault.
"""

import contextvars
import itertools
import random
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

import time_machine

from spanledger.instrumentation import run, task
from tests.support import senders
from tests.support.caching_provider import READ_FILE
from tests.support.prose import prose
from tests.support.senders import Draft, Message

START = datetime(2026, 12, 21, 11, tzinfo=UTC)
STEP_S = 4
SELLERS = {
    "anthropic": (senders.anthropic, "claude-sonnet-4-5"),
    "haiku": (senders.anthropic, "claude-haiku-4-5"),
    "bedrock": (senders.converse, "global.anthropic.claude-sonnet-4-5-20250929-v1:0"),
    "gpt4": (senders.chat, "gpt-4.1"),
    "gpt5": (senders.chat, "gpt-5-mini"),
    "gpt5_responses": (senders.responses, "gpt-5-mini"),
    "gpt5_chained": (senders.chained_responses, "gpt-5-mini"),
    "gpt56": (senders.responses, "gpt-5.6-terra"),
    "gpt56_chat": (senders.chat, "gpt-5.6-terra"),
    "gemini": (senders.gemini, "gemini-2.5-flash"),
    "deepseek": (senders.chat, "deepseek-v4-pro"),
    "langchain_gpt5": (senders.chat_openai, "gpt-5-mini"),
    "langchain_anthropic": (senders.chat_anthropic, "claude-sonnet-4-5"),
}
_OTHER_TOOLS = ("search_orders", "issue_refund", "track_parcel", "email_customer")


@dataclass(frozen=True)
class Workload:
    """Conversations of some turns. In each turn the user asks, and the model reads some files and answers."""

    conversations: int = 4
    turns: int = 1
    files: int = 0
    system_words: int = 1800
    question_words: int = 50
    file_words: int = 350
    agents: int = 1
    """The conversations go to each in turn, and each has its own system text and tools."""
    pause_s: float = 20
    """Before each turn."""
    turn_is_task: bool = False
    at_once: bool = False
    marks: tuple[str, ...] = ("prefix", "last")
    lifetime: str | None = None
    settings: dict = field(default_factory=dict)
    streamed: bool = False
    asks_diagnostics: bool = False
    miss_rate: float = 0
    sends: int = 1
    """How often each request is sent."""
    rereads: int = 0
    """How many of a turn's files the model reads a second time."""
    edits: tuple[Callable, ...] = ()
    """Each changes the draft of every request."""

    def but(self, **changes):
        return replace(self, **changes)

    def having(self, *faults):
        changes = {name: value for fault in faults for name, value in fault.changes.items()}
        return self.but(**changes, edits=(*self.edits, *(fault.edit for fault in faults if fault.edit)))


class Moment(NamedTuple):
    """What an edit may depend on."""

    conversation: int
    began: datetime
    step: int
    """Counts the requests of this conversation."""
    chance: random.Random


class Outcome(NamedTuple):
    run_id: str
    bill_usd: float
    charges: list


def perform(workload, seller, provider):
    """Runs it as a new run, once the provider's caches have been emptied."""
    connect, model = SELLERS[seller]
    run_id, together = uuid.uuid4().hex, workload.conversations if workload.at_once else 1
    with time_machine.travel(START) as traveller, run(run_id):
        provider.start_over(workload.miss_rate, together)
        send, numbers = connect(provider.url), range(workload.conversations)
        if workload.at_once:
            # The clock must not jump while another task's request is in flight.
            arguments = workload, model, send, lambda seconds: None
            with ThreadPoolExecutor(together) as pool:
                jobs = [pool.submit(contextvars.copy_context().run, _converse, one, *arguments) for one in numbers]
            for job in jobs:
                job.result()
        else:
            for number in numbers:
                _converse(number, workload, model, send, traveller.shift)
    return Outcome(run_id, provider.bill_usd, provider.charges)


def _converse(number, workload, model, send, wait):
    history, steps, chance = [], itertools.count(), random.Random(number)
    began, previous_id = _now(), None
    options = {name: getattr(workload, name) for name in ("marks", "lifetime", "streamed", "asks_diagnostics")}

    def ask():
        nonlocal previous_id
        system, tools = _agent(number % workload.agents, workload.system_words)
        draft = Draft(model, system, tools if workload.files else [], [*history], previous_id=previous_id, **options)
        draft.settings |= workload.settings
        moment = Moment(number, began, next(steps), chance)
        for edit in workload.edits:
            edit(draft, moment)
        for _ in range(workload.sends):
            previous_id, reply = send(draft)
            wait(STEP_S)
        return reply

    with nullcontext() if workload.turn_is_task else task():
        for turn in range(workload.turns):
            wait(workload.pause_s)
            with task() if workload.turn_is_task else nullcontext():
                history.append(Message("user", _question(f"{number}-{turn}", workload)))
                while (reply := ask()).call_id:
                    history.append(Message("call", "", reply.call_id, reply.arguments))
                    history.append(
                        Message("result", prose(reply.arguments["path"], workload.file_words), reply.call_id)
                    )
                history.append(Message("assistant", reply.text))


def _agent(name, system_words):
    def tool(tool_name, *parameters):
        properties = {
            one: {"type": "string", "description": prose(f"{name} {tool_name} {one}", 8)} for one in parameters
        }
        schema = {"type": "object", "properties": properties, "required": [parameters[0]]}
        return {"name": tool_name, "description": prose(f"{name} {tool_name}", 50), "parameters": schema}

    tools = [tool(READ_FILE, "path", "encoding", "limit"), *(tool(one, "order", "reason") for one in _OTHER_TOOLS)]
    return prose(f"agent {name}", system_words), tools


def _question(name, workload):
    paths = [f"files/{name}-{number}.txt" for number in range(workload.files)]
    paths[-1:-1] = paths[: workload.rereads]
    return prose(f"question {name}", workload.question_words) + (f"\nRead {', '.join(paths)}." if paths else "")


def _now():
    return datetime.now(UTC)


def _fresh_id(moment):
    return uuid.UUID(int=moment.chance.getrandbits(128), version=4)


def _shuffled(items, moment):
    return moment.chance.sample(list(items), len(items))


def _rewrite(draft, index, template):
    message = draft.messages[index]
    draft.messages[index] = message._replace(text=template.format(message.text))


# Changes that an application makes on purpose, which are no faults.


def hand_off(draft, moment):
    if moment.step >= 3:
        draft.system, draft.tools = _agent("specialist", 1500)


def summarise_every_five_turns(draft, moment):
    if dropped := (len(draft.messages) - 2) // 10 * 10 if len(draft.messages) > 2 else 0:
        summary = prose(f"summary {moment.conversation} {dropped}", 120)
        draft.messages[:dropped] = [
            Message("user", f"The conversation so far: {summary}"),
            Message("assistant", "Noted."),
        ]


def clear_results_in_fours(draft, moment):
    results = [index for index, message in enumerate(draft.messages) if message.role == "result"]
    for index in results[: max(len(results) - 1, 0) // 4 * 4]:
        _rewrite(draft, index, "[cleared]")


def keep_three_turns(draft, moment):
    del draft.messages[:-5]


def retrieve_passages(draft, moment):
    """Four of 40 passages go before the question, so a few come up again."""
    passages = [prose(f"passage {number}", 200) for number in moment.chance.sample(range(40), 4)]
    _rewrite(draft, -1, "Passages:\n\n" + "\n\n".join(passages) + "\n\nQuestion: {}")


def retrieve_into_system(draft, moment):
    draft.system += "\n\nPassages:\n\n" + prose(f"passages {moment.conversation} {moment.step}", 800)


class Fault(NamedTuple):
    causes: tuple[str, ...]
    """The cause that names it. There are two where both are fair names."""
    edit: Callable | None
    changes: dict


def _setting(cause, **changes):
    return Fault(tuple(cause.split()), None, changes)


FAULTS = {
    "no_markers": _setting("cache_not_requested", marks=()),
    "history_unmarked": _setting("cache_not_requested", marks=("prefix",)),
    "prefix_unmarked": _setting("cache_not_requested cache_never_read", marks=("automatic",)),
    "documents_marked": _setting("cache_never_read", marks=("prefix", "last")),
    "rare_prefix_marked": _setting("cache_never_read", marks=("prefix",)),
    "default_lifetime": _setting("cache_expired", lifetime=None),
    "kept_in_memory": _setting("cache_expired", lifetime="in_memory"),
    "sent_twice": _setting("repeated_request", sends=2),
    "files_read_again": _setting("repeated_tool_call", rereads=2),
}


def _fault(cause):
    def register(edit):
        FAULTS[edit.__name__] = Fault((cause,), edit, {})
        return edit

    return register


@_fault("system_changed")
def time_opens_system(draft, moment):
    draft.system = f"The time is {_now().isoformat()}.\n{draft.system}"


@_fault("system_changed")
def time_ends_system(draft, moment):
    draft.system += f"\nIt is now {_now():%A %d %B %Y, %H:%M:%S}."


@_fault("system_changed")
def task_time_opens_system(draft, moment):
    draft.system = f"This task began at {moment.began:%Y-%m-%d %H:%M:%S}.\n{draft.system}"


@_fault("system_changed")
def task_time_ends_system(draft, moment):
    draft.system += f"\nThis task began at {moment.began:%H:%M:%S}."


@_fault("system_changed")
def request_id_inside_system(draft, moment):
    draft.system = draft.system.replace("\n", f"\nRequest id: {_fresh_id(moment)}\n", 1)


@_fault("tools_changed")
def tools_shuffled(draft, moment):
    draft.tools = _shuffled(draft.tools, moment)


@_fault("tools_changed")
def tools_shuffled_for_each_task(draft, moment):
    random.Random(moment.conversation).shuffle(draft.tools)


@_fault("tools_changed")
def id_in_tool_description(draft, moment):
    draft.tools[1]["description"] += f" Quote the trace {_fresh_id(moment).hex}."


@_fault("history_changed")
def time_in_first_message(draft, moment):
    _rewrite(draft, 0, f"[{_now():%Y-%m-%d %H:%M:%S.%f}] {{}}")


@_fault("history_changed")
def reminder_opens_last_message(draft, moment):
    _rewrite(draft, -1, "Remember to keep to the policy.\n{}")


@_fault("history_changed")
def reminder_ends_last_message(draft, moment):
    _rewrite(draft, -1, "{}\nRemember to keep to the policy.")


@_fault("history_changed")
def reminder_follows_last_message(draft, moment):
    draft.messages.append(Message("user", "Remember to keep to the policy."))


@_fault("history_changed")
def old_tool_input_reordered(draft, moment):
    for index, message in enumerate(draft.messages):
        if message.arguments:
            draft.messages[index] = message._replace(arguments=dict(_shuffled(message.arguments.items(), moment)))


@_fault("settings_changed")
def thinking_budget_shrinks(draft, moment):
    draft.settings["thinking"] = {"type": "enabled", "budget_tokens": 8000 - 500 * moment.step}


@_fault("settings_changed")
def parallel_tools_alternate(draft, moment):
    draft.settings["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": moment.step % 2 == 1}


@_fault("settings_changed")
def effort_varies(draft, moment):
    draft.settings["reasoning_effort"] = ("high", "low", "medium")[moment.step % 3]


@_fault("settings_changed")
def cache_key_for_each_request(draft, moment):
    draft.settings["prompt_cache_key"] = str(_fresh_id(moment))


@_fault("settings_changed")
def cache_key_for_each_task(draft, moment):
    draft.settings["prompt_cache_key"] = f"task-{moment.conversation}"
