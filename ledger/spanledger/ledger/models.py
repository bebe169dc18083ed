"""What the ledger answers with, in Python and over HTTP. None is unknown, never zero."""

from contextvars import ContextVar
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from spanledger.ledger.budgets import BudgetPeriod
from spanledger.ledger.figures import Caveats, Gaps, PublicModel, UsageParts
from spanledger.ledger.reviews import Cause, ChangeCause, Looks

__all__ = [
    "Advice",
    "Aggregate",
    "AiStep",
    "Alternative",
    "Balance",
    "Budget",
    "BudgetReport",
    "Call",
    "CallFinding",
    "Caveats",
    "Change",
    "Comparison",
    "ComparisonPart",
    "ContextGrowth",
    "ConversationFigures",
    "Counts",
    "Dimension",
    "Dimensions",
    "ExportFile",
    "FailedCalls",
    "FailedRun",
    "FailedTasks",
    "FailureExample",
    "FailureReason",
    "FailureReport",
    "Finding",
    "FlaggedCall",
    "FoundTask",
    "Gaps",
    "Gate",
    "Margin",
    "MissingCosts",
    "ModelTotals",
    "Pass",
    "Price",
    "PromptStep",
    "ReconciledCause",
    "ReconciledDay",
    "ReconciledFigures",
    "ReconciledRow",
    "Reconciliation",
    "Run",
    "RunGaps",
    "RunKind",
    "RunPage",
    "RunStatus",
    "RunSummary",
    "SavingsReport",
    "Session",
    "SessionPage",
    "SessionUsage",
    "Side",
    "SortKey",
    "SpanRef",
    "SpendChange",
    "StateTrace",
    "Step",
    "StepOwner",
    "Subagent",
    "SubjectChange",
    "Subtotal",
    "TaskDetail",
    "TaskPage",
    "TaskStatus",
    "ToolCall",
    "ToolCost",
    "ToolReport",
    "ToolStep",
    "ToolUsage",
    "Totals",
    "Turn",
    "Unlisted",
    "UnmatchedRequests",
    "UsageGroup",
    "UsagePage",
    "UsageReport",
    "UsageRow",
]

figures_only: ContextVar[bool] = ContextVar("figures_only", default=False)
"""Whether the reader may see only figures. The server sets it for a whole request, so no route can forget it."""

_UNLESS_HIDDEN = AfterValidator(lambda value: None if figures_only.get() else value)

Text = Annotated[str | None, _UNLESS_HIDDEN]
"""Users' text, which becomes None in any answer that is made for a reader of figures only."""
_ToolArguments = Annotated[Any, _UNLESS_HIDDEN]


RunStatus = Literal["open", "completed", "failed", "cancelled", "interrupted", "incomplete"]
RunKind = Literal["batch", "chat"]

Bound = Literal["exact", "at_least", "at_most", "approximate", "unknown"]
"""How the true change relates to the one given: `at_least` if B's figure is a lower bound, `at_most` if A's is. If
both are, it is `approximate` where there is a margin, and `unknown` otherwise."""


class Advice(PublicModel):
    """One gap or caveat of a total, and what to do about it."""

    kind: Literal["gap", "caveat"]
    name: str
    count: int
    message: str
    """What is missing, and what to do about it."""
    in_progress: bool = False
    """Whether the gap comes from work that has not ended, so that it should close when the work does."""


class Priced(PublicModel):
    """An answer that says how old the ledger's list prices are."""

    prices_as_of: date | None
    """The date of the price table now in use. Stored calls keep the prices of an earlier one until `rebuild`."""


class Counts(UsageParts):
    """Tokens and calls."""

    total_input_tokens: int | None
    """All input tokens, including cache reads and writes."""
    total_output_tokens: int | None
    """All output tokens, including reasoning."""
    total_tokens: int | None
    llm_step_count: int
    """The number of model calls that were answered."""
    tool_call_count: int


class Totals(Counts):
    """Tokens, calls and cost, and what may be missing from them."""

    failed_llm_step_count: int
    estimated_cost_usd: float | None
    missing_cost_usd: float | None
    """An estimate of what the gaps cost beyond `estimated_cost_usd`. 0 with no gap, and null if any has no size."""
    complete: bool
    """Whether there is no gap. If there is one, the figures are lower bounds."""
    gaps: Gaps
    caveats: Caveats


class ModelTotals(Totals):
    """The totals of one model in a run."""

    model_provider: str | None
    model_name: str | None


class Aggregate(Totals):
    """Totals over a set of tasks."""

    started_at: datetime
    ended_at: datetime | None
    task_count: int
    open_count: int
    completed_count: int
    failed_count: int
    skipped_count: int
    cancelled_count: int
    interrupted_count: int
    avg_duration_ms: float | None
    avg_tokens_per_task: float | None
    avg_cost_per_task_usd: float | None
    cache_hit_pct: float | None
    cache_savings_usd: float | None
    """What the same calls would have cost with no prompt cache, less what they did cost."""
    wasted_tokens: int | None
    """The tokens that failed and cancelled tasks used."""
    wasted_cost_usd: float | None
    wasted_gaps: Gaps
    """The gaps that make the wasted tokens and cost lower bounds."""
    wasted_missing_cost_usd: float | None
    """An estimate of what `wasted_gaps` cost. Null if any has no size."""


class Gate(PublicModel):
    """The result of checking a cost against limits."""

    passed: bool
    reasons: list[str]
    """Why the gate failed. Empty if it passed."""


class Run(Aggregate):
    """A batch of tasks, with its totals."""

    run_id: str
    status: RunStatus
    outcome: RunStatus
    """The status, except that a run which ended well with no completed task is judged by its tasks."""
    error_message: Text


class FailureExample(PublicModel):
    subject_path: str | None
    task_id: str


class Finding(PublicModel):
    """One thing to change, and what the same work would then have cost less."""

    finding_id: str
    """An id that is the same in every run. Pass it as `finding` to list all the finding's tasks."""
    cause: Cause
    saving_usd: float
    saving_pct: float
    """The saving's share of all the cost that was asked about."""
    calls: int
    """The number of calls that would have cost less, or would not have been made."""
    description: str
    """What happens and where, in a sentence."""
    advice: str
    provider: str | None
    model: str | None
    agent: str | None
    part: Literal["system", "tools", "messages", "settings"] | None
    """The part of the request that changes. Null for the causes that are no change."""
    message: int | None
    character: int | None
    """The earliest place of the change. Both count from 1, and `character` is within the message or the part."""
    looks_like: Looks | None
    setting: str | None
    tool: str | None
    also: list[ChangeCause]
    """The other parts that change in the same requests. The saving needs them mended too."""
    stated_by_provider: bool
    """Whether the provider's own cache diagnostics name this cause."""
    examples: list[FailureExample]
    """Some of the tasks that show it."""


class FailedCalls(PublicModel):
    """The model calls that failed for one reason, whether or not they were tried again."""

    reason: str | None
    """The HTTP status, or else the error's type. Null for calls that an earlier release settled."""
    count: int
    cost_usd: float | None
    missing_cost_usd: float | None
    """An estimate of what calls that were cut off cost beyond `cost_usd`. Null if any has no size."""


class RunSummary(Priced, Run):
    """A run, with its cost by model and advice on its gaps and caveats."""

    models: list[ModelTotals]
    advice: list[Advice]
    failed_calls: list[FailedCalls]
    largest_finding: Finding | None
    """The first finding of `savings` for this run."""


class RunPage(PublicModel):
    items: list[Run]
    limit: int
    offset: int


class UsageGroup(Totals):
    """The totals of the spend that has the same value for each dimension."""

    task_count: int
    keys: dict[str, str | None]
    """The group's value for each dimension. Null means that the spend has none."""


class Unlisted(Totals):
    """The sums of some groups that an answer does not list. A task's own gaps count once for each of them."""

    group_count: int


class Subtotal(Totals):
    """The totals of all groups that have one value for the first dimension, whether they are listed or not."""

    keys: dict[str, str | None]
    rest: Unlisted | None


class UsageReport(Priced):
    """The answer to a question about spend."""

    dimensions: list[str]
    since: datetime | None
    until: datetime | None
    items: list[UsageGroup]
    total: Totals
    group_count: int
    """The number of groups that match, which may be more than `items` lists."""
    rest: Unlisted | None = None
    """All groups that `items` leaves out."""
    subtotals: list[Subtotal] = Field(default_factory=list)
    """With several dimensions, one for each value of the first that `items` has."""
    beyond_subtotals: Unlisted | None = None
    """The part of `rest` that has other values for the first dimension."""
    advice: list[Advice]
    hints: list[str]
    """A sentence for each tag or value that the question names and the ledger lacks."""
    engine: Literal["sql", "clickhouse"] = "sql"
    lag_seconds: float = 0
    """The answer may lack the changes of this many seconds. Only ClickHouse can lag."""


class Dimension(PublicModel):
    """A name to group and filter by."""

    name: str
    values: list[str]
    """The dimension's 50 commonest values."""
    value_count: int | None
    """The number of different values. Null for a period of time."""


class Dimensions(PublicModel):
    items: list[Dimension]


class Side(Aggregate):
    """One of the two runs or sessions of a comparison."""

    id: str
    advice: list[Advice]


class Margin(PublicModel):
    """The range of a change in cost, if each side lacks anything from nothing up to its estimate."""

    low_usd: float
    """The change if A lacks all of its missing cost, and B none."""
    high_usd: float
    """The change if B lacks all of its missing cost, and A none."""
    low_pct: float | None
    high_pct: float | None


class MissingCosts(PublicModel):
    """What gaps may add to the two sides of a change in cost."""

    a_missing_cost_usd: float | None
    """Null if a gap has no size, or if the figure is not money."""
    b_missing_cost_usd: float | None
    margin: Margin | None
    """Null if nothing is missing, or if the change or either side's missing cost is null."""


class Change(MissingCosts):
    """How one figure changed from A to B."""

    name: str
    a: float | None
    b: float | None
    change: float | None
    change_pct: float | None
    bound: Bound
    """`at_least` if B's figure has gaps, and `at_most` if A's has. If both have, `approximate` or else `unknown`."""


class SpendChange(MissingCosts):
    """How the tokens and the cost of some tasks changed from A to B."""

    a_task_count: int
    b_task_count: int
    a_tokens: int | None
    b_tokens: int | None
    a_cost_usd: float | None
    b_cost_usd: float | None
    cost_change_usd: float | None
    token_change: int | None
    cost_bound: Bound
    token_bound: Bound


class SubjectChange(SpendChange):
    subject: str
    a_task_ids: list[str]
    b_task_ids: list[str]
    """The subject's five most expensive tasks on each side."""


class ComparisonPart(SpendChange):
    """The change within one kind of subject. Every task of both sides is in one part, whatever `top` cuts off."""

    name: Literal["changed", "unchanged", "added", "removed", "without_subject"]
    subject_count: int


class Comparison(Priced):
    """Two runs or two sessions side by side. A is the baseline."""

    kind: Literal["runs", "sessions"]
    a: Side
    b: Side
    verdict: str
    """What can be said of the cost, in a sentence."""
    changes: list[Change]
    parts: list[ComparisonPart]
    """The parts that have tasks."""
    subjects: list[SubjectChange]
    """The subjects on both sides that changed most."""
    added_subjects: list[SubjectChange]
    """The most expensive subjects that only B has."""
    removed_subjects: list[SubjectChange]
    """The most expensive subjects that only A has."""
    changed_count: int
    only_in_a_count: int
    only_in_b_count: int
    warnings: list[str]
    gate: Gate | None
    """Null if no limit was set."""


class ToolUsage(PublicModel):
    """One tool's calls in a run or a task, and an estimate of what its results cost."""

    name: str | None
    call_count: int
    error_count: int
    inferred_count: int
    """The calls that no span timed. If there are any, the latencies are upper bounds."""
    avg_latency_ms: float
    p95_latency_ms: int
    max_latency_ms: int
    estimated_result_tokens: int | None
    """The input tokens that the tool's results added to the next step."""
    estimated_input_tokens: int | None
    """The input tokens due to the tool's results, in every later step that sent them."""
    estimated_cost_usd: float | None


class ToolReport(PublicModel):
    run_id: str
    items: list[ToolUsage]
    complete: bool
    method: str
    """How the estimates are made."""


TaskStatus = Literal["open", "completed", "failed", "skipped", "cancelled", "interrupted"]


SortKey = Literal["total_tokens", "estimated_cost_usd", "duration_ms"]


class SpanRef(PublicModel):
    trace_id: str
    span_id: str
    scope: str


class Price(PublicModel):
    """The rates that priced a call, and where they come from."""

    source: Literal["genai-prices", "price file", "seller"]
    provider: str | None = None
    model: str
    service_tier: str | None = None
    above_input_tokens: int | None = None
    """The size of input above which these rates hold, if a long-context tier applied."""
    rates: dict[str, float]
    """Dollars per million (`_mtok`, `_mchars`), per thousand (`_kcount`) or per hour. Empty for a seller's charge."""
    region: str | None = None
    discount_pct: float | None = None
    """Your own discount on the list, which `rates` include."""


class Pass(PublicModel):
    """Work that a request billed beside its answer, such as an advisor's. The call's tokens and cost include it."""

    kind: str
    model_name: str | None
    input_tokens: int | None
    output_tokens: int | None
    estimated_cost_usd: float | None


class CallFinding(PublicModel):
    """Why one call missed the cache, or what it repeats."""

    cause: Cause
    description: str
    missed_tokens: int | None
    """The tokens that it could have read from the cache, and did not."""


class Call(UsageParts):
    """One model request or one tool execution, however many spans describe it."""

    task_id: str
    call_index: int
    type: Literal["model", "tool"]
    status: Literal["answered", "failed", "cut_off", "cache_hit", "clone"]
    agent: str
    call_kind: str
    metric_key: str
    event_id: str | None
    event_name: str | None
    used_fallback: bool
    model_provider: str | None
    model_name: str | None
    response_id: str | None
    tool_name: str | None
    tool_call_id: str | None
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cache_write_1h_tokens: int | None
    estimated_cost_usd: float | None
    missing_cost_usd: float | None
    """An estimate of what the call cost beyond `estimated_cost_usd`. 0 with no gap, and null if its gap has no size."""
    started_at: datetime
    ttft_ms: int | None
    """The time from the request to the provider's first stream item of any kind."""
    elapsed_ms: int | None
    """A model call's duration."""
    tool_latency_ms: int | None
    error_type: str | None
    error_message: Text
    lacks: list[str]
    """The names of the gaps and caveats that this call counts towards."""
    spans: list[SpanRef]
    """The spans that were merged into this call."""
    price: Price | None
    node: str | None = None
    """The LangGraph node that made the call."""
    units: dict[str, int | float] = Field(default_factory=dict)
    """What else the call was billed by, such as `input_audio_tokens`, `web_searches` or `input_characters`."""
    passes: list[Pass] = Field(default_factory=list)
    assumptions: list[str] = Field(default_factory=list)
    """What the call's price assumes, if the call counts towards `calls_at_assumed_rate`."""
    user: str | None = None
    """The call's own user, or else its task's."""
    tags: dict[str, str] = Field(default_factory=dict)
    """The call's own tags, and those of its task that have other names."""
    tier: str | None = None
    """A model call's service tier, such as `standard`, `batch`, `flex` or `priority`."""
    tool: str | None = None
    """The tool that this call is, or the nearest one that it was made inside of."""
    inferred: bool = False
    """Whether the tool call is known only from the model's requests, so that its latency is an upper bound."""
    findings: list[CallFinding] = Field(default_factory=list)
    service: str | None = None
    environment: str | None = None


class Subagent(PublicModel):
    """An agent to which a task delegated work."""

    task_id: str
    tool_call_id: str | None
    execution_id: str | None
    name: str | None
    model: str | None
    total_tokens: int | None
    tool_use_count: int | None
    duration_ms: int | None
    tool_status: str | None
    agent_status: str | None
    settled_at: datetime | None
    estimated_cost_usd: float | None
    calls_seen: bool
    """Whether the sub-agent's own calls arrived. If they did not, its tokens are in no total."""


class PromptStep(PublicModel):
    step_index: int
    role: Literal["system", "human"]
    content: Text


class ToolCall(PublicModel):
    id: str | None
    name: str | None
    arguments: _ToolArguments


class AiStep(PublicModel):
    step_index: int
    role: Literal["ai"]
    content: Text
    input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cached_input_tokens: int | None
    reasoning_tokens: int | None
    finish_reason: str | None
    model_name: str | None
    tool_calls: list[ToolCall]


class ToolStep(PublicModel):
    step_index: int
    role: Literal["tool"]
    name: str | None
    tool_call_id: str | None
    content_preview: Text
    """The first 2,000 characters of the tool's result."""


Step = Annotated[PromptStep | AiStep | ToolStep, Field(discriminator="role")]


class StateTrace(Counts):
    """The counts and the steps of a LangGraph state."""

    steps: list[Step]


class UsageRow(Totals):
    """One task, with its totals and its outcome."""

    task_id: str
    run_id: str
    session_id: str | None
    trace_id: str
    trace_url: str | None
    subject_id: str | None
    subject_path: str | None
    model_provider: str | None
    model_name: str | None
    """The model that used most tokens."""
    status: TaskStatus
    error_type: str | None
    error_message: Text
    diagnostic_code: str | None
    skip_reason: Text
    duration_ms: int | None
    created_at: datetime
    tags: dict[str, str]
    steps: list[Step] | None = Field(default=None, exclude_if=lambda steps: steps is None)
    """The task's messages. The field is left out unless they were asked for."""
    user: str | None = None
    service: str | None = None
    environment: str | None = None


class UsagePage(PublicModel):
    items: list[UsageRow]
    limit: int
    offset: int


class FoundTask(UsageRow):
    whole: Totals | None = Field(default=None, exclude_if=lambda whole: whole is None)
    """With `matching`, the row has only the task's calls that match, and this has them all."""


class TaskPage(PublicModel):
    items: list[FoundTask]
    limit: int
    offset: int
    task_count: int
    """The number of matching tasks on all pages."""
    total: Totals | None
    """With `matching`, the total that `usage` gives. It is null if `finding` or `complete` narrows the list."""
    hints: list[str]


class StepOwner(PublicModel):
    """The agent that a step belongs to."""

    agent: str
    inside_tool: str | None
    """The tool inside which the agent ran, as a sub-agent does."""
    call_index: int | None
    """The step's call. Null for a message that is known only from a request."""


class ContextGrowth(PublicModel):
    """How a model step's input compares with that of the last answered step of the same conversation and model."""

    since_step: int | None
    """That step's `step_index`. Null if there is none, or if either input is unknown."""
    added_tokens: int | None
    source_step: int | None
    """The likeliest source: the earlier answer if it is over half of the growth, or else the longest new text."""


class TaskDetail(Priced, UsageRow):
    """A usage row with its calls, tools and sub-agents."""

    calls: list[Call]
    tools: list[ToolUsage]
    tool_cost_method: str
    """How the estimates in `tools` are made."""
    subagents: list[Subagent]
    advice: list[Advice]
    step_chars: dict[int, int]
    """The whole length of each step's text, by `step_index`, whether or not the text is kept."""
    step_findings: dict[int, list[CallFinding]]
    """The findings of each model step's call, by `step_index`."""
    step_owners: dict[int, StepOwner]
    step_growth: dict[int, ContextGrowth]
    """Both are by `step_index`. Only model steps have a growth."""
    hints: list[str]
    """Why the steps have no text, and how to get it."""


class ConversationFigures(PublicModel):
    """The figures that turns and sessions share."""

    call_count: int
    fallback_count: int
    wall_time_ms: int | None
    elapsed_ms: int
    """The sum of the model calls' durations. Calls can overlap, so this is not wall time."""
    tool_invocation_mode: str | None


class Turn(UsageRow, ConversationFigures):
    """One task of a session."""

    turn_index: int
    """The task's place among all the session's tasks, in time order."""
    turn_number: int
    """The turn's place, not counting nested tasks. A nested task has the number of the turn that it ran in."""
    nested: bool


class Session(Aggregate, ConversationFigures):
    """A conversation, with its totals."""

    session_id: str
    turn_count: int
    nested_count: int
    """How many of the tasks in `turn_count` ran inside another turn."""
    anomalous_value: int
    """The number of turns that declared another `tool_invocation_mode` than the session's."""


class SessionUsage(Priced):
    """A session, with one page of its turns and one of its calls."""

    session: Session
    turns: list[Turn]
    calls: list[Call]
    subagents: list[Subagent]
    """The sub-agents of the turns on this page, and those whose turn has not arrived."""
    advice: list[Advice]
    limit: int
    offset: int
    turn_count: int
    call_count: int


class SessionPage(PublicModel):
    items: list[Session]
    limit: int
    offset: int


class FailedRun(PublicModel):
    """A run that failed or has failed tasks."""

    run_id: str
    status: str
    outcome: str
    """The status, except that it is also `failed` if the run came to its end but no task succeeded."""
    seen_count: int
    """The number of tasks."""
    ok_count: int
    failed_count: int
    cancelled_count: int
    """The number of cancelled tasks. The report gives no reason for them, though the run's waste includes them."""
    error_message: Text
    started_at: datetime
    ended_at: datetime | None


class FailureReason(PublicModel):
    """The tasks that failed with the same error, whatever ids and amounts their messages hold."""

    reason_id: str
    """An id that is the same in every run. Pass it as `reason` to list all the reason's tasks."""
    diagnostic_code: str | None
    error_type: str | None
    message: Text
    """The error message of the first example."""
    count: int
    wasted_tokens: int | None
    wasted_cost_usd: float | None
    missing_cost_usd: float | None
    """An estimate of what the gaps cost beyond `wasted_cost_usd`. Null if any has no size."""
    complete: bool
    gaps: Gaps
    examples: list[FailureExample]


class FailureReport(PublicModel):
    runs: list[FailedRun]
    reasons: list[FailureReason]
    tasks: list[UsageRow]
    reason_count: int
    task_count: int
    wasted_tokens: int | None
    wasted_cost_usd: float | None
    """What all `task_count` failed tasks cost, whether or not they and their reasons are listed."""
    missing_cost_usd: float | None
    """An estimate of what the gaps cost beyond `wasted_cost_usd`. Null if any has no size."""
    complete: bool
    gaps: Gaps
    """Those of the failed tasks, and the lost spans of the runs asked about, which may be a failed task's."""
    limit: int
    offset: int


class Alternative(PublicModel):
    """What the same calls would have cost at another model or tier."""

    model: str | None
    tier: str | None
    """Null leaves each call its own model, or its own tier."""
    cost_usd: float | None
    change_pct: float | None
    """Against what the calls did cost. Null if some of them have no price today."""
    calls: int
    """The number of calls that were priced again."""
    unchanged_calls: int
    """The calls that keep their cost, such as embeddings beside a model that chats."""
    unpriced_calls: int
    """The calls that have no price either way, and so are not in `cost_usd`."""
    assumptions: list[str]


class ToolCost(PublicModel):
    """An estimate of what a tool's results cost as model input."""

    name: str | None
    call_count: int
    cost_usd: float


class FailedTasks(PublicModel):
    """The tasks that failed or were cancelled, and all that they spent."""

    count: int
    cost_usd: float | None
    missing_cost_usd: float | None


class SavingsReport(Priced):
    """What to change, and what that would have saved. Only `findings` are part of `saving_usd`."""

    run_id: str | None
    since: datetime | None
    until: datetime | None
    verdict: str
    """What could be saved and how much could be examined, in words."""
    cost_usd: float | None
    missing_cost_usd: float | None
    complete: bool
    examined_cost_usd: float
    """The cost of the calls whose requests the meter read."""
    examined_pct: float | None
    saving_usd: float
    """All findings together, with nothing counted twice."""
    saving_pct: float | None
    findings: list[Finding]
    """The largest first, and 50 at most."""
    finding_count: int
    alternatives: list[Alternative]
    caution: str | None
    """What the alternatives do not tell."""
    tools: list[ToolCost]
    """The five tools whose results cost most."""
    tools_sample_pct: float | None
    """If `tools` is scaled up from a sample of the tasks, that sample's share of the cost."""
    failed_call_count: int
    failed_calls: list[FailedCalls]
    failed_tasks: FailedTasks
    hints: list[str]
    gate: Gate | None
    """Null if no limit was set."""


class Budget(PublicModel):
    name: str
    """What it covers, as in `tag:customer=acme`, `each tag:customer` or `all spend`."""
    dimension: str | None
    """Null if it covers all spend."""
    value: str | None
    """Null if it covers all spend, or each value of the dimension."""
    per: BudgetPeriod
    max_cost_usd: float


class Balance(Budget):
    """Where one value stands against its budget, in the current day or month."""

    spent_usd: float
    """The cost, with open tasks, the estimates of missing cost, and the stand-ins for calls without a price."""
    remaining_usd: float
    """Requests are stopped while this is 0."""
    used_pct: float | None
    """Null if the limit is 0."""
    resets_at: datetime
    stopped_requests: int


class BudgetReport(PublicModel):
    budgets: list[Budget]
    items: list[Balance]
    """The fullest first."""
    total: int
    """The number of balances on all pages."""
    limit: int | None
    offset: int
    hints: list[str]


Verdict = Literal["match", "calls_missing", "known_gap", "calls_extra", "price_differs", "not_traced"]
AGREEING = ("match", "not_traced")


class ReconciledFigures(PublicModel):
    """One side of a row. A figure is null if the export does not give it, or if it is in another row of the day."""

    input_tokens: int | None
    """All input tokens, including cache reads and writes."""
    output_tokens: int | None
    cached_input_tokens: int | None
    cache_write_tokens: int | None
    calls: int | None
    searches: int | None
    cost_usd: float | None


class FlaggedCall(PublicModel):
    """A call that may be a duplicate."""

    run_id: str
    task_id: str
    span_id: str
    request_id: str | None


class RunGaps(PublicModel):
    run_id: str
    gaps: dict[str, int]


class UnmatchedRequests(PublicModel):
    """The provider's first few request ids for each kind of difference."""

    missing: list[str]
    """Requests that were billed and are not in the ledger."""
    extra: list[str]
    """Requests that are in the ledger, and were not billed or were billed fewer times."""
    different: list[str]
    """Requests that both sides have, with different figures."""


class ReconciledRow(PublicModel):
    """The bill against the ledger, for one day and one model or other charge."""

    day: date
    since: datetime
    until: datetime
    """The end of the time that was compared. That is the UTC day, unless the export covers less or has longer rows."""
    running: bool
    """Whether the day has yet to end, or the provider has yet to count all of it."""
    provider: str
    model: str | None
    """The model's name in the ledger, or in the export if the ledger does not have the model."""
    billed_as: list[str]
    """The export's names for the model."""
    charge: str | None
    """What a row without a model is for."""
    billed: ReconciledFigures
    ledger: ReconciledFigures
    verdict: Verdict
    differs: list[str] = Field(default_factory=list)
    """The figures that are further apart than the tolerance."""
    explanation: str | None = None
    next_step: str | None = None
    commands: list[str] = Field(default_factory=list)
    runs: list[RunGaps] = Field(default_factory=list)
    """Some of the runs whose gaps may explain the difference."""
    missing_cost_usd: float | None = None
    """An estimate of what the ledger's gaps cost here. Null unless the bill has more and every gap has a size."""
    unexplained_usd: float | None = None
    """The difference less `missing_cost_usd`, or 0 if the gaps explain it. If calls are missing from an export with
    tokens, the difference is the worth of those tokens at the ledger's rates."""
    possible_duplicates: list[FlaggedCall] = Field(default_factory=list)
    requests: UnmatchedRequests | None = None
    implied_rates: dict[str, float] | None = None
    """The bill's own rates, in dollars per million tokens: `input`, `output`, `cache_read`, `cache_write`."""
    implied_discount_pct: float | None = None


class ReconciledCause(PublicModel):
    """One cause of differences, on however many days and models it shows."""

    provider: str
    verdict: Verdict
    rows: list[int]
    """The positions of its rows in the reconciliation's `rows`."""
    shortfall_usd: float | None
    excess_usd: float | None
    unvalued_tokens: int
    """The billed tokens of unknown cost. With any, `shortfall_usd` is a lower bound, or null if none is known."""
    next_step: str
    commands: list[str]
    """The commands of all its rows, in the order to run them."""


class ReconciledDay(PublicModel):
    day: date
    billed_usd: float | None
    ledger_usd: float | None
    billed_tokens: int | None
    ledger_tokens: int | None
    agrees: bool
    running: bool


class ExportFile(PublicModel):
    name: str
    provider: str
    format: str
    since: datetime
    until: datetime


class Reconciliation(Priced):
    """The ledger against a provider's exports."""

    agrees: bool
    """Whether every row's verdict is `match` or `not_traced`."""
    billed_usd: float | None
    """What the provider billed. Null if the export has no costs."""
    ledger_usd: float | None
    """The ledger's cost. If the export has costs, this covers only the rows that it has them for."""
    difference_usd: float | None
    """The billed cost less the ledger's."""
    shortfall_usd: float | None
    """The billed cost that the ledger lacks, without `not_traced_usd`. No excess is taken off it."""
    excess_usd: float | None
    """The ledger's cost that was not billed, as with a discount. Both are null if the export has no costs."""
    unvalued_tokens: int
    """The billed tokens whose cost the ledger lacks and nothing tells. With any, the shortfall and the excess are lower
    bounds, `shortfall_usd` is null if none of it is known, and `accounted_pct` is null."""
    shortfall_tokens: int | None
    excess_tokens: int | None
    """Both are null if the export has no usage."""
    not_traced_usd: float
    """The billed cost that no span could carry."""
    explained_by_gaps_usd: float
    """The part of the difference that gaps with a size account for."""
    billed_tokens: int | None
    ledger_tokens: int | None
    accounted_pct: float | None
    """The share of the bill, or else of its tokens, that the ledger has. No excess makes up for a shortfall."""
    tolerance_pct: float
    files: list[ExportFile]
    notes: list[str]
    days: list[ReconciledDay]
    rows: list[ReconciledRow]
    causes: list[ReconciledCause]
    """The causes of the rows that do not match, the most expensive first."""
