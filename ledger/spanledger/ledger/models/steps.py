"""A task's conversation."""

from typing import Annotated, Literal

from pydantic import Field

from spanledger.ledger.figures import Model
from spanledger.ledger.models.text import Arguments, Text
from spanledger.ledger.models.totals import Counts


class PromptStep(Model):
    step_index: int
    role: Literal["system", "human"]
    content: Text


class ToolCall(Model):
    id: str | None
    name: str | None
    arguments: Arguments


class AiStep(Model):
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


class ToolStep(Model):
    step_index: int
    role: Literal["tool"]
    name: str | None
    tool_call_id: str | None
    content_preview: Text
    """2,000 characters at most."""


Step = Annotated[PromptStep | AiStep | ToolStep, Field(discriminator="role")]


class StateTrace(Counts):
    steps: list[Step]
