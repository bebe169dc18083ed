"""A call's times and counts as span attributes, for the helpers and the LangChain glue alike."""

from typing import Any

from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger import attributes as names
from spanledger.ledger.facts import Usage


class Stopwatch:
    def __init__(self) -> None:
        self._began = runtime.clock()
        self.first_item_ms: int | None = None
        self.first_text_ms: int | None = None

    def stream_item(self, *, visible_text: bool) -> None:
        if self.first_item_ms is None or (visible_text and self.first_text_ms is None):
            now_ms = runtime.milliseconds_since(self._began)
            self.first_item_ms = now_ms if self.first_item_ms is None else self.first_item_ms
            self.first_text_ms = now_ms if visible_text else None

    def attributes(self) -> dict[str, Any]:
        first = self.first_item_ms
        return {
            names.ELAPSED_MS: runtime.milliseconds_since(self._began),
            names.FIRST_ITEM_MS: first,
            names.FIRST_TEXT_MS: self.first_text_ms,
            "gen_ai.response.time_to_first_chunk": None if first is None else first / 1000,
        }


def response_attributes(id: str | None, model: str | None, finish_reason: str | None) -> dict[str, Any]:
    reasons = finish_reason and [finish_reason]
    return {"gen_ai.response.id": id, "gen_ai.response.model": model, "gen_ai.response.finish_reasons": reasons}


def usage_attributes(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        # The conventions have had two names for cache writes, and both are in use.
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        names.CACHE_WRITE_1H_TOKENS: usage.cache_write_1h,
    }
