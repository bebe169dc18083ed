"""The attribute in which the meter's spans carry news of a batch.

A span for each line would overflow every queue on the way, so one span carries many lines, as compressed JSON.
"""

import zlib
from base64 import b64decode, b64encode

import msgspec

from spanledger.ledger.dialects.payloads.counts import bounded
from spanledger.ledger.dialects.payloads.responses import MAX_CHARGE_USD, MAX_PASSES
from spanledger.ledger.dialects.values import MAX_COUNT, in_pieces
from spanledger.ledger.facts import BatchNews, Reply, Usage
from spanledger.ledger.text import label
from spanledger.ledger.usage_arithmetic import COUNT_FIELDS

LINES_PER_SPAN = 1_000

_MAX_BYTES = 16_384 * LINES_PER_SPAN
_MAX_NAMES = 2
_decode = msgspec.json.Decoder(BatchNews).decode


def packed(news: BatchNews) -> list[str]:
    return in_pieces(b64encode(zlib.compress(msgspec.json.encode(news))).decode())


def unpacked(pieces: object) -> BatchNews | None:
    """Returns None if the attribute was damaged on its way, or holds what the meter cannot have written."""
    try:
        text = "".join(pieces)  # type: ignore[arg-type]
        news = _decode(zlib.decompressobj().decompress(b64decode(text), _MAX_BYTES))
    except (TypeError, ValueError, zlib.error):
        return None
    numbers = [*news.names, news.ended_ns, news.billed, news.free]
    numbers += [number for line in news.lines for number in (line.key, line.created_ns)]
    is_sound = (
        len(news.names) <= _MAX_NAMES
        and not news.is_imported
        and _are_within(numbers, 2**63 - 1)
        and _are_labels(news.provider, news.host, news.model)
        and all(_is_sound(line.reply) for line in news.lines)
    )
    return news if is_sound else None


def _is_sound(reply: Reply) -> bool:
    passes = reply.passes or ()
    return (
        len(passes) <= MAX_PASSES
        and _has_counts(reply.usage)
        and all(_has_counts(one.usage) and _are_labels(one.kind, one.model) for one in passes)
        and _are_labels(reply.response_id, reply.model, reply.finish_reason, reply.region, reply.refusal)
        and _are_within([reply.charge_nanos, reply.quoted_nanos], 2 * MAX_CHARGE_USD * 10**9)
        and (not reply.unread or reply.unread == bounded(reply.unread))
    )


def _has_counts(usage: Usage) -> bool:
    units = usage.units or {}
    counts = [*(getattr(usage, name) for name in COUNT_FIELDS), *units.values()]
    return _are_within(counts, 4 * MAX_COUNT) and _are_labels(*units)  # an input is a sum of several counts


def _are_within(numbers: list[int | None] | list[float], most: int) -> bool:
    return all(0 <= number <= most for number in numbers if number)


def _are_labels(*texts: str | None) -> bool:
    return all(label(text) == text for text in texts if text)
