"""Calls and sub-agents."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from spanledger.ledger.figures import Model, UsageParts
from spanledger.ledger.models.text import Text


class SpanRef(Model):
    trace_id: str
    span_id: str
    scope: str


class Price(Model):
    source: Literal["genai-prices", "price file", "seller"]
    provider: str | None = None
    model: str
    service_tier: str | None = None
    above_input_tokens: int | None = None
    """Set where a long-context tier applied."""
    rates: dict[str, float]
    """Dollars per million (`_mtok`, `_mchars`), per thousand (`_kcount`) or per hour. Empty for a seller's charge."""
    region: str | None = None
    discount_pct: float | None = None
    """Your own discount on the list, which `rates` include."""


class Pass(Model):
    """Work that a request billed beside its answer. It is in the call's tokens and cost."""

    kind: str
    model_name: str | None
    input_tokens: int | None
    output_tokens: int | None
    estimated_cost_usd: float | None


class Call(UsageParts):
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
    started_at: datetime
    ttft_ms: int | None
    """To the provider's first stream item of any kind."""
    elapsed_ms: int | None
    """A model call's duration."""
    tool_latency_ms: int | None
    error_type: str | None
    error_message: Text
    lacks: list[str]
    """The gaps and caveats that this call counts towards."""
    spans: list[SpanRef]
    price: Price | None
    node: str | None = None
    """The LangGraph node that made it."""
    units: dict[str, int | float] = Field(default_factory=dict)
    """What else it was billed by, such as `input_audio_tokens`, `web_searches` or `input_characters`."""
    passes: list[Pass] = Field(default_factory=list)
    assumptions: list[str] = Field(default_factory=list)
    """What its price assumes, where it counts towards `calls_at_assumed_rate`."""
    user: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    """Its own, and its task's where it has none of that name. The same goes for its user."""


class Subagent(Model):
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
    """If not, its tokens are in no total."""
