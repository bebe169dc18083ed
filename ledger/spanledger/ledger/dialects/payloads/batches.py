"""What the Batch APIs of OpenAI, Anthropic and Gemini answer: the lines of results, and a batch's status."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from spanledger.ledger.dialects.payloads.counts import ODD_COUNTS, bounded, note_unread
from spanledger.ledger.dialects.payloads.responses import read_response
from spanledger.ledger.dialects.values import NumberReader, dig, first_of, mapping, positive
from spanledger.ledger.facts import BatchLine, BatchNews
from spanledger.ledger.text import int_digest, label, real_id

_GEMINI_FIELDS = ("candidates", "usageMetadata", "usage_metadata", "promptFeedback", "embedding")
_GEMINI_LINE = {"key", "request", "response", "metadata", "status", "error"}
_ANTHROPIC_FREE = ("errored", "canceled", "expired")
_OPENAI_ENDS = ("completed", "failed", "expired", "cancelled")
_GEMINI_ENDS = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
_PLAUSIBLE_S = (1_600_000_000, 9_000_000_000)  # from before the first Batch API to the end of 64-bit nanoseconds
_BATCH_IN_NAME = re.compile(
    r"((?:msg)?batch_[\w-]+?)_(?:output|results)\b"  # as OpenAI and Anthropic name their files
    r"|((?:msg)?batch_(?:[0-9a-f-]{36}(?![0-9a-z])|[a-zA-Z]*\d[a-zA-Z0-9]*+))(?!.*error)"  # Azure's ids have hyphens
    r"|^batch-(\w+)"  # Gemini's
)
_FILE_IN_NAME = re.compile(r"file-[a-zA-Z0-9]+")


class Result(NamedTuple):
    provider: str
    """The provider whose format the line has."""
    line: BatchLine | None
    """None if the request failed, expired or was cancelled, and so is free."""
    is_proof: bool
    """True if it has a billed line's whole form, which a user's own log or data set is unlikely to have."""


class ResultReader:
    """Reads the lines of one file, or one batch's inline results."""

    def __init__(self) -> None:
        self._nameless: Counter[int] = Counter()

    def read(self, document: Mapping[str, Any]) -> Result | None:
        """Returns None for a document that is no batch's result."""
        response, result = mapping(document.get("response")), mapping(document.get("result"))
        if "custom_id" in document and result.get("type") in ("succeeded", *_ANTHROPIC_FREE):
            provider, body, is_billed = "anthropic", result.get("message"), result["type"] == "succeeded"
            is_whole = True
        elif "custom_id" in document and (
            "status_code" in response or "body" in response or mapping(document.get("error"))
        ):
            provider, body = "openai", mapping(response.get("body"))
            has_failed = (
                document.get("error") or body.get("error") or (positive(response.get("status_code")) or 0) > 299
            )
            is_billed = body.get("usage") or not (has_failed or "results" in body)  # moderation is free
            is_whole = "status_code" in response and ("usage" in body or "model" in body)
        elif any(name in response for name in _GEMINI_FIELDS):
            provider, body = "gcp.vertex_ai" if "processed_time" in document else "gcp.gemini", response
            is_billed = "usageMetadata" in response or not _error_in(document, response)
            has_usage = any(name in response for name in ("usageMetadata", "usage_metadata", "embedding"))
            is_whole = has_usage and "key" in document and document.keys() <= _GEMINI_LINE
        elif ("key" in document or "processed_time" in document) and mapping(_error_in(document, response)):
            provider, body, is_billed, is_whole = "gcp.gemini", None, False, False
        else:
            return None
        line = self.billed_line(document, mapping(body)) if is_billed else None
        return Result(provider, line, is_whole and line is not None)

    def billed_line(self, document: Mapping[str, Any], body: Mapping[str, Any]) -> BatchLine:
        if "tokenCount" in body and "usageMetadata" not in body:  # Gemini's embeddings
            body = {**body, "usageMetadata": {"promptTokenCount": body["tokenCount"]}}
        reply = read_response(body, numbers := NumberReader())
        if numbers.anomalies:
            note_unread(reply, ODD_COUNTS)
        reply.unread = bounded(reply.unread) if reply.unread else None
        reply.response_id, reply.service_tier = real_id(reply.response_id), None
        ids = real_id(label(document.get("id"))), reply.response_id
        name = first_of(document, ("custom_id", "key"))
        identity = [name, *ids, reply.usage.input, reply.usage.output] if any(ids) else document
        key = int_digest(json.dumps(identity, sort_keys=True))
        if not (name or any(ids)):  # two requests may have got the same answer
            self._nameless[key] += 1
            key = int_digest(f"{key} {self._nameless[key]}")
        is_embedding = "embedding" in body or body.get("object") == "list"
        return BatchLine(key, reply, is_embedding, _time_ns(first_of(body, ("created", "created_at", "createTime"))))


def tells_of_an_error(document: Mapping[str, Any]) -> bool:
    return bool(_error_in(document, mapping(document.get("response"))))


def _error_in(document: Mapping[str, Any], response: Mapping[str, Any]) -> Any:
    return first_of(document, ("error", "status")) or response.get("error")


def batch_name(batch_id: object) -> int:
    return int_digest(f"batch {str(batch_id).rpartition('/')[2]}")


def file_name(file_id: object) -> int:
    return int_digest(f"file {str(file_id).rpartition('/')[2]}")


def batch_in(name_of_file: str) -> int | None:
    """Returns the batch whose id is in the name of a file of results. OpenAI's file of errors is none."""
    found = _BATCH_IN_NAME.search(name_of_file)
    return batch_name(found[1] or found[2] or found[3]) if found else None


def name_on_disk(name_of_file: str) -> int:
    """Returns the batch or the file of results that a saved file may be named after."""
    file = _FILE_IN_NAME.search(name_of_file)
    return batch_in(name_of_file) or (file_name(file[0]) if file else batch_name(name_of_file.partition(".")[0]))


def read_status(status: Mapping[str, Any]) -> tuple[BatchNews, list[Any] | None] | None:
    """Returns what a status says, and any results that it holds. Its total only repeats the lines."""
    numbers, inline, file = NumberReader(), None, None
    if "processing_status" in status:
        about, has_ended, ended = status, status["processing_status"] == "ended", status.get("ended_at")
        billed = numbers.count(dig(status, "request_counts", "succeeded"))
    elif "input_file_id" in status or status.get("object") == "batch":
        about, has_ended = status, status.get("status") in _OPENAI_ENDS
        ended, file = status.get(f"{status.get('status')}_at"), status.get("output_file_id")
        billed = numbers.count(dig(status, "request_counts", "completed"))
        if not billed:  # some hosts leave the counts at 0
            is_free = status.get("status") == "failed" or billed == 0
            billed = 0 if is_free and not (file or dig(status, "usage", "input_tokens")) else None
    elif str(status.get("name")).startswith("batches/"):
        about = mapping(status.get("metadata"))
        state, output = str(about.get("state")), mapping(about.get("output") or status.get("response"))
        has_ended, ended, file = state.endswith(_GEMINI_ENDS), about.get("endTime"), output.get("responsesFile")
        inline = dig(first_of(output, ("inlinedResponses", "inlinedEmbedContentResponses")), "inlinedResponses")
        billed = numbers.count(dig(about, "batchStats", "successfulRequestCount"))
        if billed is None and not (file or inline or state.endswith("SUCCEEDED")):
            billed = 0  # Google omits counts of zero
    else:
        return None
    if not (batch_id := label(status.get("id") or status.get("name"))):
        return None
    news = BatchNews((batch_name(batch_id), *([file_name(file)] if file else ())))
    news.model = (label(about.get("model")) or "").removeprefix("models/") or None
    if has_ended:
        news.has_ended, news.ended_ns, news.billed = True, _time_ns(ended), billed
    return news, inline if has_ended and isinstance(inline, list) else None


def _time_ns(stated: object) -> int | None:
    seconds = positive(stated)
    if isinstance(stated, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(stated)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return round(seconds * 10**6) * 1_000 if seconds and _PLAUSIBLE_S[0] < seconds < _PLAUSIBLE_S[1] else None
