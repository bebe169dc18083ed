"""The tables as of the latest migration. They are private; users query the views of docs/reference/api.md.

`traces`, `fact_chunks`, `messages`, `settings` and `budgets` hold what was received. All else is derived from them.
"""

from typing import Any

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, Sequence, Table, Text, text

from spanledger.ledger.figures import FIGURES, UNKNOWN_UNLESS_REPORTED

REVISION = "0010"
VERSION_TABLE = "spanledger_version"

metadata = MetaData()
_ROW_ID = BigInteger().with_variant(Integer, "sqlite")


def _key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _numbers(*names: str) -> list[Column[Any]]:
    return [Column(name, BigInteger) for name in names]


def _sums(*names: str) -> list[Column[Any]]:
    return [Column(name, Double if name.endswith("_nanos") else BigInteger) for name in names]


def _texts(*names: str) -> list[Column[Any]]:
    return [Column(name, Text) for name in names]


def _tag_set() -> Column[Any]:
    """The column that says which of its task's sets of `tags` a row has."""
    return Column("tag_set", Integer, nullable=False, server_default="0")


def _table(name: str, *columns: Column[Any], **options: Any) -> Table:
    return Table(f"spanledger_{name}", metadata, *columns, **options)


def _index(table: Table, *columns: str, where: str | None = None, unique: bool = False) -> None:
    partial: dict[str, Any] = {"sqlite_where": text(where), "postgresql_where": text(where)} if where else {}
    Index(f"{table.name}_by_{columns[0]}", *(table.c[name] for name in columns), unique=unique, **partial)


settings = _table("settings", _key("name", Text), _required("body", Text))

# A trace's version is the number of spans that it has `received`. It is dirty while it is `settled` to an earlier one.
# It is `relevant` once it has a GenAI span. A column named `trace` or `task` holds an `id` from `traces` or `tasks`.
IS_DIRTY = "received > settled AND relevant = 1"
# Intake notes a trace's filing and call windows, and then `noted_ns` is `touched_ns`. A process of another format
# moves only `touched_ns`, so its spans are noted later and their trace is settled again. NULL asks only for the noting.
IS_UNNOTED = "coalesce(noted_ns, 0) <> touched_ns"
HAS_GENAI, HAS_NO_GENAI = "relevant = 1", "relevant = 0"
traces = _table(
    "traces",
    Column("id", _ROW_ID, primary_key=True),
    _required("trace_id", LargeBinary),
    _required("received"),
    _required("settled"),
    _required("relevant", Integer),
    _required("touched_ns"),
    Column("has_lost_claims", Integer),
    Column("is_set_aside", Integer),
    Column("awaits_root", Integer),
    # These stand in for a trace that has no derived rows, or whose facts cannot be read.
    Column("started_ns", BigInteger),
    *_texts("run_id", "session_id"),
    Column("noted_ns", BigInteger, server_default="0"),
    sqlite_autoincrement=True,
)
_index(traces, "trace_id", unique=True)
_index(traces, "id", where=IS_DIRTY)
_index(traces, "touched_ns", where=HAS_NO_GENAI)
_index(traces, "started_ns", "id", where=HAS_GENAI)
_index(traces, "noted_ns", "id", where=IS_UNNOTED)

fact_chunks = _table("fact_chunks", _key("trace"), _key("received"), _required("body", LargeBinary))
messages = _table("messages", _key("trace"), _key("digest"), *_texts("content", "tool_calls"))

# Read by nothing. Processes of formats before 0007 write to it whenever they store spans, so it has to exist.
call_windows = _table(
    "call_windows",
    _required("slot"),
    _required("scope"),
    _required("trace"),
    _required("body", LargeBinary),
)
_index(call_windows, "slot", "scope")
_index(call_windows, "trace")

# Finds the traces that may hold the same call. `facts/call_index.py` describes a row.
call_index = _table(
    "call_index",
    Column("id", _ROW_ID, primary_key=True),
    *map(_required, ("slot", "producer", "block", "needs_clues")),
    *(_required(name, LargeBinary) for name in ("response_ids", "tool_ids", "clues", "body")),
)
_index(call_index, "slot", "producer")
_index(call_index, "block")

# A trace is settled together with every trace that `offers` a key which it `wants`.
links = _table("trace_links", _key("trace"), _key("offers"), _required("wants"), sqlite_with_rowid=False)
_index(links, "offers")

# Of the traces that claim a key, the one that sorts first holds the original call.
claims = _table("claims", _key("key"), _key("rank"), _key("tie_break"), _key("trace"), sqlite_with_rowid=False)
_index(claims, "trace")

# Always empty. Settlers on PostgreSQL lock a key by inserting it.
key_locks = _table("key_locks", _key("key"))

price_entries = _table("price_entries", _key("id"), _required("entry", Text))

tasks = _table(
    "tasks",
    _key("id", _ROW_ID),
    _required("task_id", Text),
    _required("trace"),
    _required("trace_id", Text),
    _required("run_id", Text),
    _required("status", Text),
    _required("started_ns"),
    # The figures add up the subtotals. `total_tokens` and `cost_nanos` come from `Sums.stated`, for sorting and views.
    *_numbers("ended_ns", "duration_ms", "total_tokens", *FIGURES),
    *_texts("session_id", "subject_id", "subject_path", "model_provider", "model_name"),
    *_texts("error_type", "error_message", "diagnostic_code", "skip_reason"),
    *_numbers("nested", "call_count", "elapsed_ms"),
    Column("fallback_count", BigInteger, server_default="0"),
    *_texts("tool_invocation_mode", "user_id", "service", "environment"),
    # A hash of the set of cells (a day and the `DAILY_KEYS`) that the task has spend in. See `_daily_sums`.
    Column("shape", BigInteger),
    _tag_set(),
)
task_keys = Sequence("spanledger_task_keys")  # in PostgreSQL, where several processes add tasks at once
_index(tasks, "task_id", unique=True)
_index(tasks, "trace")
_index(tasks, "run_id", "started_ns", "task_id")
_index(tasks, "session_id", "started_ns", where="session_id IS NOT NULL")

# The commonest values of `tier` and `tool` take no space. Rows of formats before 0008 have NULL in both.
STORED_STANDARD_TIER = ""
OWN_NAME = ""  # the `tool` of a tool's own row in `calls`
calls = _table(
    "calls",
    _key("task"),
    _key("call_index"),
    _required("span_id", Text),
    _required("scope", Text),
    _required("is_tool", Integer),
    _required("status", Text),
    _required("started_ns"),
    _required("elapsed_ms"),
    _required("lacks", Integer),  # the call's gaps and caveats, as `FLAG_BITS`
    *_texts("name", "provider", "request_id", "finish_reason"),
    *_numbers(
        *dict.fromkeys((*UNKNOWN_UNLESS_REPORTED, "cache_write_1h_tokens")),
        *("price_entry", "input_cost_nanos", "result_chars", "thread"),
    ),
    *_texts("merged_spans", "error_type", "error_message"),
    # NULL stands for the default agent and call kind.
    *_texts("agent", "call_kind", "metric_key", "event_id", "event_name"),
    *_numbers("used_fallback", "ttft_ms"),
    *_texts("details", "node"),
    # NULL stands for the task's value, and the empty string for no value.
    *_texts("service", "environment", "user_id"),
    _tag_set(),
    *_texts("tier", "tool"),
    *_numbers("missing_nanos"),  # set only if the call has a gap, with a size
    sqlite_with_rowid=False,
)

steps = _table(
    "steps",
    _key("task"),
    _key("step_index"),
    _required("role", Text),
    *_numbers("trace", "digest", "call_index"),
    *_texts("name", "tool_call_id"),
    *_numbers("chars"),
    sqlite_with_rowid=False,
)

# A task's spend, split by the dimensions of its calls. Every task has a row. A NULL `user_id` stands for the task's.
subtotals = _table(
    "subtotals",
    _key("task"),
    _key("position"),
    _required("started_ns"),
    _required("kind", Text),
    *_texts("provider", "model", "model_family", "tier", "agent", "node", "tool", "service", "environment", "user_id"),
    _tag_set(),
    *_numbers(*FIGURES),
    *_numbers("stand_in_nanos"),  # what only budgets charge, for calls without a price
    sqlite_with_rowid=False,
)

tags = _table(
    "tags",
    _key("task"),
    _key("tag_set", Integer),
    _key("name", Text),
    _required("value", Text),
    sqlite_with_rowid=False,
)

# The gaps and caveats that are raised, each on the subtotal at some position or on the whole task.
WHOLE_TASK = -1
flags = _table(
    "flags",
    _key("task"),
    _key("position"),
    _key("flag", Text),
    _required("is_gap", Integer),
    _required("count"),
    sqlite_with_rowid=False,
)

# What advice quotes about a task's flags. `particulars` holds one detail of a flag, such as an unpriced model's name.
findings = _table(
    "findings", _required("task"), _required("run_id", Text), _required("flag", Text), _required("particulars", Text)
)
_index(findings, "task")
_index(findings, "run_id", "flag")

# What a subtotal's calls cost that they need not have. `kind_json` is a `WasteKind`, and rows of one `finding` are
# reported together.
WASTE_SUMS = ("call_count", "cost_nanos", "missing_nanos")
waste = _table(
    "waste",
    _key("task"),
    _key("position"),
    _key("kind_json", Text),
    *_numbers("finding", *WASTE_SUMS, "place"),
    sqlite_with_rowid=False,
)

# Marks that say which sums are out of date. Each transaction that changes usage rows adds one.
stale_sums = _table("stale_sums", Column("id", _ROW_ID, primary_key=True), _required("body", LargeBinary))

# Sums are kept by blocks of task ids, so a change recomputes its block, not its run or its day. `version` grows in the
# order of commits, so that a copy of the ledger can ask what has changed.
BLOCK_SIZE = 256
blocks = _table("blocks", _key("block"), _required("version"), _required("changed_ns"))
_index(blocks, "version")

run_blocks = _table(
    "run_blocks",
    _key("block"),
    _key("run_id", Text),
    _key("status", Text),
    *_numbers("task_count", "started_ns", "ended_ns", "timed_count", "duration_ms"),
    *_sums(*FIGURES),
    sqlite_with_rowid=False,
)
_index(run_blocks, "run_id")

flag_blocks = _table("flag_blocks", _required("block"), *_texts("run_id", "status", "flag"), *_numbers("count"))
_index(flag_blocks, "block")
_index(flag_blocks, "run_id")


def _lines(*keys: str) -> list[Column[Any]]:
    """The columns of a table of lines, which `sums.py` describes."""
    return [*_texts(*keys, "flag"), *_sums("count", *FIGURES)]


model_blocks = _table("model_blocks", _required("block"), *_lines("run_id", "provider", "model"))
_index(model_blocks, "block")
_index(model_blocks, "run_id")

DAILY_KEYS = ("kind", "provider", "model", "model_family", "tier", "service", "environment")


def _daily_sums() -> list[Column[Any]]:
    """The columns of the sums by day. `started_ns` is the start of the day.

    A task is counted, with its own flags, in every cell that it has spend in. Tasks of one `shape` fill the same cells,
    so a query counts each task once by taking the count from a single cell of each shape.
    """
    return [_required("started_ns"), _required("shape"), *_lines(*DAILY_KEYS)]


day_blocks = _table("day_blocks", _required("block"), *_daily_sums())
_index(day_blocks, "block")
_index(day_blocks, "started_ns", "block")

days = _table("days", *_daily_sums(), *_numbers("first_block", "last_block"))
_index(days, "started_ns")

WASTE_KEYS = ("provider", "model", "agent")
DAILY_WASTE_KEYS = (*WASTE_KEYS, "model_family", "tier", "service", "environment")


def _waste_sums(*keys: str) -> list[Column[Any]]:
    return [
        _required("block"),
        *_texts(*keys, "kind_json"),
        *_numbers("finding", "place", "last_task"),
        *_sums(*WASTE_SUMS),
    ]


run_waste = _table("run_waste", *_waste_sums("run_id", *WASTE_KEYS))
_index(run_waste, "block")
_index(run_waste, "run_id")

day_waste = _table("day_waste", *_waste_sums(*DAILY_WASTE_KEYS), *_numbers("started_ns"))
_index(day_waste, "block")
_index(day_waste, "started_ns")

run_events = _table(
    "run_events",
    _required("trace"),
    _required("run_id", Text),
    _required("kind", Text),
    _required("at_ns"),
    *_texts("execution_id", "status", "error_message"),
    _required("dropped_spans"),
    Column("session_id", Text),
)
# The kind of event for a trace that was set aside. `execution_id` is the trace's id, and `error_message` the cause.
SET_ASIDE = "unsettled"
IS_SET_ASIDE = f"kind = '{SET_ASIDE}'"
_index(run_events, "kind", "trace", where=IS_SET_ASIDE)
_index(run_events, "trace")
_index(run_events, "run_id")

runs = _table("runs", _key("run_id", Text), _required("started_ns"), sqlite_with_rowid=False)
_index(runs, "started_ns")

sessions = _table("sessions", _key("session_id", Text), _required("last_turn_ns"), *_texts("tool_invocation_mode"))
_index(sessions, "last_turn_ns")

# Rounds are also a feed of changes, ordered by `seq`. `session_id` is empty for a round outside any session.
NOT_IN_FEED = 0
rounds = _table(
    "rounds",
    _key("session_id", Text),
    _key("round_id", Text),
    _required("seq"),
    _required("trace"),
    _required("task_id", Text),
    _required("span_ids", Text),
    _required("started_ns"),
    _required("round_index"),
    *_numbers("ttft_ms", "elapsed_ms", "prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens"),
    _required("had_event", Integer),
    _required("retracted", Integer),
)
_index(rounds, "seq")
_index(rounds, "trace", "task_id", "round_index")

subagents = _table(
    "subagents",
    _required("trace"),
    _required("task_id", Text),
    _required("position"),
    *_texts("session_id", "tool_call_id", "execution_id", "name", "model"),
    *_numbers("total_tokens", "tool_use_count", "duration_ms"),
    *_texts("tool_status", "agent_status"),
    *_numbers("settled_ns", "cost_nanos", "calls_seen"),
)
_index(subagents, "trace")
_index(subagents, "session_id")

# The columns are those of an `Account`.
budgets = _table(
    "budgets",
    *(_key(name, Text) for name in ("dimension", "period", "value")),
    _required("max_cost_nanos"),
    sqlite_with_rowid=False,
)

# These are kept for each dimension that has a budget. `balances.py` describes them.
balance_blocks = _table(
    "balance_blocks",
    *(_key("dimension", Text), _key("started_ns"), _key("value", Text), _key("block")),
    _required("spent_nanos", Double),
    sqlite_with_rowid=False,
)
_index(balance_blocks, "dimension", "block")


def _account_in_period() -> list[Column[Any]]:
    return [_key("dimension", Text), _key("period", Text), _key("started_ns"), _key("value", Text)]


balances = _table(
    "balances", *_account_in_period(), _required("spent_nanos", Double), _required("version"), sqlite_with_rowid=False
)
_index(balances, "version")

budget_stops = _table("budget_stops", *_account_in_period(), _key("trace"), _required("count"), sqlite_with_rowid=False)
_index(budget_stops, "trace")

# The tables whose rows are deleted with their `task`, and with their `trace`. `call_index` has rows of many traces.
TASK_TABLES = (calls, steps, subtotals, flags, waste, tags, findings)
TRACE_TABLES = (tasks, run_events, budget_stops, subagents, rounds, links, claims, fact_chunks, messages)
