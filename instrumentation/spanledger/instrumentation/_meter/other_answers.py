"""Answers in forms that the ledger does not read, each turned into OpenAI's as it arrives."""

import re
from typing import Any

from spanledger.instrumentation._meter.answers import AnswerBuilder
from spanledger.ledger.dialects.values import dig, mapping, mappings, positive
from spanledger.ledger.text import label


class OllamaAnswer(AnswerBuilder):
    """An answer of Ollama's own API. Applications have paths like its own, so no other form of usage is taken."""

    may_matter = re.compile(rb'"(?:done"\s*:\s*true|error")').search

    def take_whole(self, body: dict[str, Any], *, is_intact: bool) -> None:
        self.take_event(body)
        self.is_finished = self.error is None

    def take_oversized_event(self, fields: dict[str, Any]) -> None:
        self.take_event(fields)

    def take_event(self, event: Any) -> None:
        if not isinstance(event, dict):
            return
        if event.get("error"):
            super().take_event({"error": True})
            return
        self.has_begun, self.body["model"] = True, event.get("model")
        self.is_finished = self.is_over = event.get("done") is True
        self.is_no_call = event.get("done_reason") in ("load", "unload")
        if "prompt_eval_count" in event or "eval_count" in event:
            self.body["finish_reason"] = event.get("done_reason")
            self.body["usage"] = {
                "prompt_tokens": event.get("prompt_eval_count"),
                "completion_tokens": event.get("eval_count", 0 if self.is_finished else None),
            }


class XaiGrpcAnswer(AnswerBuilder):
    """A completion of xAI's gRPC API, whole or in chunks."""

    def take_whole(self, body: dict[str, Any], *, is_intact: bool) -> None:
        self.take_event(body)
        self.is_finished = True

    def take_event(self, event: Any) -> None:
        self.has_begun = True
        self.body |= {name: event[name] for name in ("id", "model") if name in event}
        if tier := event.get("serviceTier"):
            self.body["service_tier"] = str(tier).removeprefix("SERVICE_TIER_").lower()
        if reason := dig(event, "outputs", 0, "finishReason"):
            self.body["finish_reason"] = str(reason).removeprefix("REASON_").lower()
            self.is_finished = True
        if usage := mapping(event.get("usage")):
            reasoning = usage.get("reasoningTokens", 0)
            self.body["usage"] = {
                "prompt_tokens": usage.get("promptTokens"),
                "completion_tokens": usage.get("completionTokens", 0) + reasoning,
                "prompt_tokens_details": {"cached_tokens": usage.get("cachedPromptTextTokens", 0)},
                "completion_tokens_details": {"reasoning_tokens": reasoning},
                "cost_in_usd_ticks": int(usage.get("costInUsdTicks", 0)),
            }
            has_tools = usage.get("serverSideToolsUsed") or usage.get("numSourcesUsed")
            self.unread = "the tools that xAI ran" if has_tools and "costInUsdTicks" not in usage else None


class AssistantsRunAnswer(AnswerBuilder):
    """A run of OpenAI's Assistants API. The process that submitted it counts it, once an answer shows its end."""

    may_matter = re.compile(rb'"thread\.run"').search
    bulk_fields = ()

    def __init__(self) -> None:
        super().__init__()
        self.unread = "an Assistants run (POST /threads/*/runs) whose end was not fetched"

    @property
    def is_pending(self) -> bool:
        return not self.body.get("usage")

    def take_whole(self, body: dict[str, Any], *, is_intact: bool) -> None:
        self._take_run(body)
        self.is_finished, self.listed = self.error is None, mappings(body.get("data"))

    def take_oversized_event(self, fields: dict[str, Any]) -> None:
        pass

    def take_event(self, event: Any) -> None:
        if dig(event, "object") == "thread.run":  # each of its steps has a usage too, which the run's includes
            self._take_run(event)
            if event.get("status") == "requires_action":  # the caller may go on with the run before this stream ends
                self.is_finished = self.is_over = True

    def _take_run(self, run: dict[str, Any]) -> None:
        self.has_begun, self.body = True, {"id": run.get("id"), "model": run.get("model")}
        if run.get("usage") and run.get("status") not in ("queued", "in_progress", "requires_action", "cancelling"):
            self.body["usage"], self.is_finished = run["usage"], True
            if run.get("status") != "completed" and not any(map(positive, mapping(run["usage"]).values())):
                self.error = label(dig(run, "last_error", "code") or run.get("status"))
                self.has_begun, self.is_finished, self.is_over, self.unread = False, False, True, None
                return
            has_hosted_tools = any(tool.get("type") != "function" for tool in mappings(run.get("tools")))
            self.unread = "the hosted tools of an Assistants run" if has_hosted_tools else None
