"""Every figure that totals carry, declared once.

The classes here are public models, and their annotations are the declarations. The sums, the advice and the export
follow from them. A new gap or caveat takes one field here, and no migration.
"""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict

_D = TypeVar("_D")

FigureKind = Literal["cost", "tokens", "calls", "outcomes", "tasks"]
"""The kinds of figure that a gap can make too low. A gap that hides one kind also hides those listed before it."""


class PublicModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    def __getitem__(self, name: str) -> Any:
        """Allows `model["field"]`, so that code written for the API's JSON reads these models too."""
        if name not in type(self).model_fields:
            raise KeyError(name)
        return getattr(self, name)


@dataclass(frozen=True)
class FromUsage:
    """A count that each model call has, and that totals add up."""

    field: str
    """The name of the count in `facts.Usage`."""


@dataclass(frozen=True)
class Flag:
    """A gap or a caveat."""

    counted_on: Literal["call", "task", "run"]
    """A task's flag could concern any of its calls, so it shows once in each group that holds one of them."""
    advice: str
    hides: FigureKind = "calls"
    """The figures that a gap makes a lower bound. A caveat hides nothing, whatever this says."""
    of_any_model: bool = False
    """True if the flag shows that a task has unseen calls, so that no filter on a model or an agent rules it out."""
    bit: int | None = None
    """The bit that marks the calls concerned. It is stored, so it never changes and is never used again."""
    details_intro: str | None = None
    """The words with which the advice introduces the details that accounting has noted, if it notes any."""


class UsageParts(PublicModel):
    """The counts beside input and output, under one name on calls and on totals."""

    cached_input_tokens: Annotated[int | None, FromUsage("cache_read")]
    cache_write_tokens: Annotated[int | None, FromUsage("cache_write")]
    reasoning_tokens: Annotated[int | None, FromUsage("reasoning")]


class Gaps(PublicModel):
    """Reasons why spend may be missing."""

    def hide(self, what: FigureKind) -> bool:
        return any(self[name] for name in gaps_hiding(what))

    calls_without_usage: Annotated[
        int,
        Flag(
            "call",
            "Answered model calls reported no token counts, or only a part. For streams, set `stream_usage=True`"
            ' (LangChain) or `stream_options={"include_usage": True}` (OpenAI). ADK 1 and Vercel AI 5 need content'
            " capture on, and google-genai needs automatic function calling off.",
            hides="tokens",
            bit=0,
        ),
    ] = 0
    unpriced_calls: Annotated[int, Flag("call", "Calls used a model with no known price.", hides="cost", bit=1)] = 0
    open_tasks: Annotated[
        int,
        Flag(
            "task",
            "Tasks have not ended, so they may spend more. Wait for them, or check whether their process was killed.",
            hides="outcomes",
        ),
    ] = 0
    open_runs: Annotated[
        int,
        Flag(
            "run",
            "The run began and has not ended. Wait for it, or check whether its process was killed.",
            hides="tasks",
        ),
    ] = 0
    cut_off_calls: Annotated[
        int,
        Flag(
            "call",
            "Model calls were cut off by a cancel, a timeout or a lost connection, and may have been billed in full."
            " Raise the timeout if this recurs. `instrument()` estimates their cost, which a gate accepts with"
            " `--max-missing`.",
            hides="tokens",
            bit=5,
        ),
    ] = 0
    dropped_spans: Annotated[
        int,
        Flag(
            "task",
            "Spans were dropped because the database was unavailable for too long or they were unusable."
            " The log of the agent or of the server, or the output of `import`, names the cause.",
            hides="tasks",
            of_any_model=True,
        ),
    ] = 0
    calls_without_parent: Annotated[
        int,
        Flag(
            "task",
            "Calls hang from a span that never arrived, so others may be lost too. Export every span of a trace,"
            " unsampled, and flush before the process exits.",
            bit=4,
        ),
    ] = 0
    unaccounted_tokens: Annotated[
        int,
        Flag(
            "task",
            "An agent's span declares this many tokens beyond the calls beneath it. Instrument all its model clients,"
            " and check that no span is sampled or filtered out.",
            of_any_model=True,
        ),
    ] = 0
    subagents_without_calls: Annotated[
        int,
        Flag(
            "task",
            "Sub-agents gave their tokens only in status reports, which have no split and no price, so they are in no"
            " total. Send their spans under the delegating tool's span.",
            of_any_model=True,
        ),
    ] = 0
    unread_usage: Annotated[
        int,
        Flag(
            "call",
            "Spans show usage that no counted call explains, so it is in no total. Record those requests with"
            " `instrument()`, or give their spans `gen_ai.operation.name`, `gen_ai.request.model` and"
            " `gen_ai.usage.*`. Where the meter cannot read a request's cost, put a `model_call` around it.",
            bit=6,
            details_intro="They are of",
        ),
    ] = 0
    unsettled_traces: Annotated[
        int,
        Flag(
            "run",
            "Traces are stored but were set aside, because they could not be settled, so their latest spans are in no"
            " total. Remove the cause, and run `spanledger rebuild`.",
            hides="tasks",
            details_intro="They are",
        ),
    ] = 0


class Caveats(PublicModel):
    """Reasons why the money may be off, though nothing is missing."""

    calls_without_cache_detail: Annotated[
        int,
        Flag(
            "call",
            "The producer cannot report a cache figure that the price depends on, so those tokens are priced as plain"
            " input. Use `instrument()` or a producer that reports cache reads and writes.",
            bit=2,
        ),
    ] = 0
    calls_priced_by_name: Annotated[
        int,
        Flag(
            "call",
            "A price was found by the model's name alone, and your host may charge otherwise."
            " Set `gen_ai.provider.name`, or give the model's rates with `spanledger prices set`.",
            bit=3,
        ),
    ] = 0
    calls_at_assumed_rate: Annotated[
        int,
        Flag(
            "call",
            "The span or the price list lacks something that the charge depends on, so a rate was assumed."
            " `instrument()` reads what spans leave out.",
            bit=7,
            details_intro="The price assumes",
        ),
    ] = 0
    calls_at_old_prices: Annotated[
        int,
        Flag(
            "call",
            "The price table was more than 60 days old when these calls were made, so its rates may be out of date.",
            bit=9,
        ),
    ] = 0
    possible_duplicates: Annotated[
        int,
        Flag(
            "call",
            "Calls look like repeats of other counted calls, but the evidence does not suffice to merge them, so the"
            " total may be too high. Pass the trace context on to gateways, or send the ledger one side's spans only."
            " `instrument()` marks the hits in LangChain's cache.",
            bit=8,
            details_intro="They are",
        ),
    ] = 0


def _declared(model: type[PublicModel], kind: type[_D]) -> dict[str, _D]:
    return {name: one for name, field in model.model_fields.items() for one in field.metadata if isinstance(one, kind)}


GAPS, CAVEATS = _declared(Gaps, Flag), _declared(Caveats, Flag)
FLAGS = GAPS | CAVEATS
FLAG_BITS = {name: 1 << flag.bit for name, flag in FLAGS.items() if flag.bit is not None}
CALL_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.counted_on == "call")
CALL_GAPS = tuple(name for name in CALL_FLAGS if name in GAPS)
CALL_GAP_BITS = sum(FLAG_BITS[name] for name in CALL_GAPS)
TASK_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.counted_on == "task")

REMEDIES = "remedies"
"""The name under which accounting notes, beside the details of flags, each price that would end an assumption."""

USAGE_PARTS = {name: source.field for name, source in _declared(UsageParts, FromUsage).items()}
USAGE_COLUMNS = {"input_tokens": "input", "output_tokens": "output", **USAGE_PARTS}
"""Maps each column of token counts to its field in `facts.Usage`."""

UNKNOWN_UNLESS_REPORTED = (*USAGE_COLUMNS, "cost_nanos")
SIZE_OF_GAPS = ("missing_nanos", "sized_gaps")
"""The estimated cost of the gaps that have a size, and their number. Both are None while there is no such gap."""
OPTIONAL_FIGURES = (*UNKNOWN_UNLESS_REPORTED, *SIZE_OF_GAPS)
FIGURES = (*OPTIONAL_FIGURES, "cache_saving_nanos", "llm_step_count", "failed_llm_step_count", "tool_call_count")
"""What any set of calls adds up to, beside its flags. A name that ends in `_nanos` is money, in nano-dollars."""


@cache
def gaps_hiding(what: FigureKind) -> frozenset[str]:
    """The gaps that make a figure of this kind a lower bound."""
    levels = get_args(FigureKind)
    return frozenset(name for name, gap in GAPS.items() if levels.index(gap.hides) >= levels.index(what))


def total(*parts: int | None) -> int | None:
    """Adds the parts that are known. The sum is None if none of them is."""
    result = None
    for part in parts:
        if part is not None:
            result = part if result is None else result + part
    return result
