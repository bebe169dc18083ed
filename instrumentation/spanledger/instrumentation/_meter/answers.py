"""Gathering a provider's answer, from a whole body or from a stream's events, with all that bears on its bill."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from spanledger.instrumentation._requests.answer_text import AnswerText
from spanledger.ledger.dialects.payloads.provider_tools import OTHER_WORK
from spanledger.ledger.dialects.payloads.vocabulary import word_set
from spanledger.ledger.dialects.values import dig, first_of, mapping, mappings, positive

_MAX_TOOL_CALLS = 10_000
_MAX_GROUNDED_EVENTS = 64

may_change_the_bill = re.compile(
    rb'"(?:usage"\s*:\s*\{|(?:finish_reason|stop_reason|error)"\s*:\s*["{]|finishReason"|stopReason"|blockReason"'
    rb'|groundingMetadata"|server_tool_use"|message_stop"|response\.(?:completed|incomplete|failed)"|error"\s*[,}]'
    rb'|interaction"|amazon-bedrock-|executed_tools"|executableCode"|urlContextMetadata"|(?:status_|error_)?code"\s*:\s*[1-9]'
    rb'|web_search"\s*:|search_(?:info|results?)")'
).search
"""Finds the events of a stream that must be decoded. The one prefix that all its branches share keeps it quick."""

BULK_FIELDS = ("data", "embedding", "embeddings")
"""The fields that hold vectors or pictures, which are never decoded."""
FIELD_AT_AN_END = re.compile(
    r'"(usage|usageMetadata|tool_usage|svg_usage|groundingMetadata|tools|model|modelVersion|id|responseId|service_tier'
    r'|status|finish_reason|finishReason|stop_reason|background|prompt_eval_count)"\s*:\s*'
)
"""The fields to look for at the two ends of a document that is too large to keep."""

_COPIED_FIELDS = frozenset(
    (
        *("id", "responseId", "model", "modelVersion", "service_tier", "serviceTier", "performanceConfig", "trace"),
        *("usageMetadata", "x_groq", "tool_usage", "svg_usage", "tools", "background", "groundingMetadata"),
        *("amazon-bedrock-trace", "agent_id"),
    )
)
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_ENDING_STATUSES = ("completed", "incomplete", "failed", "cancelled", "requires_action")
_ANSWER_FIELDS = (*BULK_FIELDS, *word_set("choices content output candidates predictions result results text"))
_ERROR_CODES = ("code", "error_code", "errcode", "status_code")
_SUCCESS = re.compile(r"0+|20+|ok|success", re.IGNORECASE)
BEDROCK_METRICS = "amazon-bedrock-invocationMetrics"


class AnswerBuilder:
    """Folds a stream's events into the response that the provider would have sent whole, less its text."""

    may_matter: Callable[[bytes], object] = may_change_the_bill
    bulk_fields: tuple[str, ...] = BULK_FIELDS

    def __init__(self) -> None:
        self.body: dict[str, Any] = {}
        self.text = AnswerText()
        self.is_stream = False
        self.has_begun = False
        """True once a stream has had an event that is not an error."""
        self.is_finished = False
        """True once the model has stopped, so that the usage so far is all that there will be."""
        self.is_over = False
        """True once nothing that follows can matter."""
        self.is_intact = True
        self.error: str | None = None
        self._executed: dict[str, dict[str, Any]] = {}
        self.is_no_call = False
        self.listed: list[Mapping[str, Any]] = []
        """The items of an answer that is a list, each of which could have been fetched by itself."""
        self.unread: str | None = None
        """What else may be billed, which the answer does not count."""

    @property
    def is_pending(self) -> bool:
        return self.body.get("status") in ("queued", "in_progress")

    def take_whole(self, body: dict[str, Any], *, is_intact: bool) -> None:
        self.body, self.is_finished, self.is_intact = body, True, is_intact
        if _is_error(body):
            self._take_error(body)

    def take_oversized_event(self, fields: dict[str, Any]) -> None:
        """Take the fields that were found at the ends of an event that was too large to keep."""
        if not fields.keys().isdisjoint(("usage", "usageMetadata")):
            self.is_intact = False
            self.take_event({**fields, "id": self.body.get("id"), "candidates": [fields]})
            self.is_finished |= "usage" in fields

    def take_event(self, event: Any) -> None:
        if not isinstance(event, dict):
            return
        kind = event.get("type")
        if isinstance(whole := event.get("response") or event.get("interaction") or event.get("message"), dict):
            self._take_snapshot(whole, kind)
        else:
            self._take_fields(event)
        if isinstance(metadata := event.get("metadata"), dict) and "usage" in metadata:  # Nova's own stream
            self._take_fields(metadata)
        if kind == "message_delta":
            self._take_finish_reason(dig(event, "delta", "stop_reason"))
            self.body["stop_details"] = dig(event, "delta", "stop_details") or self.body.get("stop_details")
        elif kind == "content_block_start":
            self._take_block(mapping(event.get("content_block")))
        elif kind == "message-end":  # Cohere
            self._take_usage(mapping(dig(event, "delta", "usage")))
            self.is_finished = True
        elif kind == "error" or event.get("error") or (kind is None and not self.has_begun and _is_error(event)):
            self._take_error(event)
            self.is_over = True  # SDKs raise here, and not all of them close the response
        elif isinstance(kind, str) and kind.endswith((".done", ".completed")) and event.get("usage"):
            self.is_finished = True  # the last event of pictures, speech or a transcript
        self.has_begun |= self.error is None
        if BEDROCK_METRICS in event:
            self.body[BEDROCK_METRICS] = event[BEDROCK_METRICS]
        if kind in _LAST_EVENTS or BEDROCK_METRICS in event or (event.get("usage") and "metrics" in event):
            self.is_finished = self.is_over = True

    def _take_snapshot(self, whole: dict[str, Any], kind: object) -> None:
        self.body |= {name: value for name, value in whole.items() if value is not None}
        self.is_finished |= whole.get("status") in _ENDING_STATUSES
        if kind == "response.failed" and not whole.get("usage"):
            self._take_error(whole)

    def _take_fields(self, event: dict[str, Any]) -> None:
        body = self.body
        for name in _COPIED_FIELDS.intersection(event):
            body[name] = event[name] or body.get(name)
        body |= {name: True for name in OTHER_WORK.intersection(event) if event[name]}
        if dig(event, "start", "toolUse", "type") == "server_tool_use":  # Bedrock's Converse
            body["output"] = {"message": {"content": [event["start"]]}}
        for choice in mappings(event.get("choices")):
            self._take_executed_tools(mappings(dig(choice, "delta", "executed_tools")))
            self._take_finish_reason(choice.get("finish_reason"))
            self._take_usage(mapping(choice.get("usage")))  # Moonshot
        for candidate in mappings(event.get("candidates")):
            self._take_finish_reason(candidate.get("finishReason"))
            self._take_grounding(candidate)
        self._take_finish_reason(event.get("stopReason") or dig(event, "promptFeedback", "blockReason"))
        if usage := mapping(event.get("usage")):
            self._take_usage(usage)
            self.is_over |= self.is_finished and event.get("choices") == []

    def _take_usage(self, usage: Mapping[str, Any]) -> None:
        """Merge in running totals. A count that a later event leaves out, or gives only a placeholder for, stays."""
        if not usage:
            return
        earlier = mapping(self.body.get("usage"))
        placeholders = () if any(map(usage.get, _INPUT_COUNTS)) else _INPUT_COUNTS
        given = {
            name: one
            for name, one in usage.items()
            if one is not None and not (name in placeholders and name in earlier)
        }
        self.body["usage"] = {**earlier, **given}

    def _take_block(self, block: Mapping[str, Any]) -> None:
        if block.get("type") == "server_tool_use":
            blocks = self.body["content"] = self.body.get("content") or []
            if len(blocks) < _MAX_TOOL_CALLS:
                blocks.append({"type": block["type"], "name": block.get("name")})

    def _take_executed_tools(self, tools: list[Mapping[str, Any]]) -> None:
        """Groq sends each tool twice under one index, when it starts and with its output."""
        for tool in tools if len(self._executed) < _MAX_TOOL_CALLS else ():
            known = self._executed.setdefault(str(tool.get("index")), {})
            known |= {name: tool[name] for name in ("type", "name") if tool.get(name)}
            self.body["choices"] = [{"message": {"executed_tools": list(self._executed.values())}}]

    def _take_grounding(self, candidate: Mapping[str, Any]) -> None:
        kept = {name: candidate[name] for name in ("groundingMetadata", "urlContextMetadata") if candidate.get(name)}
        if any("executableCode" in part for part in mappings(dig(candidate, "content", "parts"))):
            kept["content"] = {"parts": [{"executableCode": True}]}
        candidates = mappings(self.body.get("candidates"))
        if kept and kept not in candidates:
            self.body["candidates"] = [*candidates[:_MAX_GROUNDED_EVENTS], kept]

    def _take_finish_reason(self, reason: object) -> None:
        if reason and isinstance(reason, str) and reason != "error":
            self.body["finish_reason"], self.is_finished = self.body.get("finish_reason") or reason, True

    def _take_error(self, holder: Mapping[str, Any]) -> None:
        """Note only the kind of an error, since its message may quote the prompt."""
        kinds = (dig(holder, "error", "type"), dig(holder, "error", "code"), _error_code(holder))
        self.error = next((str(kind)[:64] for kind in kinds if isinstance(kind, str | int) and kind), "error")


def _is_error(body: Mapping[str, Any]) -> bool:
    """Whether a body that came with HTTP 200 tells of an error, and holds neither an answer nor a count."""
    if any(map(body.get, _ANSWER_FIELDS)) or any(map(positive, mapping(body.get("usage")).values())):
        return False
    says_so = "error" in (body.get("type"), body.get("object"), body.get("status")) or body.get("success") is False
    return says_so or bool(body.get("error") or body.get("errors") or _error_code(body))


def _error_code(body: Mapping[str, Any]) -> Any:
    codes = (first_of(holder, _ERROR_CODES) for holder in (body, mapping(body.get("base_resp"))))
    return next((code for code in codes if code and not _SUCCESS.fullmatch(str(code))), None)
