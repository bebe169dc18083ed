"""The limits on a request and on what it decodes to, and the errors that refuse a request for good.

A limit on bytes is not enough, since a few compressed kilobytes can stand for millions of objects.
"""

from enum import Enum

import msgspec

from spanledger.ledger.errors import BadInput
from spanledger.ledger.facts import Origin
from spanledger.ledger.spans import Attributes, origin_of

MIB = 2**20
MAX_REQUEST_BYTES = 64 * MIB
MAX_DEPTH = 24
"""Levels of nesting in one attribute's value."""

_BYTES_PER_ATTRIBUTE, _BYTES_PER_TAG = 32, 128  # the overhead of each, beside its text


class RequestLimit(Enum):
    """Each limit at the default size limit, with its name for messages. A larger size limit scales them all up."""

    SPANS = 100_000, "spans or log records"
    GROUPS = 200_000, "resources and scopes"
    EVENTS = 500_000, "events and links"
    FIELDS = 4_000_000, "fields"
    BRACKETS = 2_000_000, "opening brackets, those in its texts included"
    REPEATED_BYTES = 128 * MIB, "bytes of resource attributes, repeated for each scope and span"


class Undecodable(BadInput):
    """The request or document is malformed."""


class TooLarge(BadInput):
    """The request or document is over a limit."""


class TooDeep(Undecodable):
    def __init__(self) -> None:
        super().__init__(f"A value is nested more than {MAX_DEPTH} levels deep.")


class Allowance:
    """What is left of one request's limits. Decoders spend from it before they build objects."""

    def __init__(self, max_bytes: int = MAX_REQUEST_BYTES) -> None:
        self._scale = max(1.0, max_bytes / MAX_REQUEST_BYTES)
        self._spent: dict[RequestLimit, int] = {}

    def maximum(self, limit: RequestLimit) -> int:
        return int(limit.value[0] * self._scale)

    def check(self, limit: RequestLimit, count: int) -> None:
        if count > self.maximum(limit):
            raise _too_large(f"{self.maximum(limit):,} {limit.value[1]}")

    def spend(self, limit: RequestLimit, count: int) -> None:
        spent = self._spent[limit] = self._spent.get(limit, 0) + count
        self.check(limit, spent)

    def origin(self, resource: Attributes, scope: str, version: str, spans: int) -> Origin:
        """Build the `Origin` of so many `spans`, and spend the bytes that it repeats.

        A resource is sent once, but read again for each scope, and its labels are stored with each span.
        """
        texts = sum(len(value) for value in resource.values() if isinstance(value, str)) + sum(map(len, resource))
        self.spend(RequestLimit.REPEATED_BYTES, texts + _BYTES_PER_ATTRIBUTE * len(resource))
        origin = origin_of(resource, scope, version)
        stored = len(msgspec.msgpack.encode(origin)) + _BYTES_PER_TAG * len(origin.tags)
        self.spend(RequestLimit.REPEATED_BYTES, spans * stored)
        return origin

    def check_brackets(self, body: bytes) -> int:
        """Check and return the number of opening brackets, or 0 for a body that is too short to have too many.

        Those inside texts count too, because readers parse the JSON that attributes hold.
        """
        brackets = body.count(b"{") + body.count(b"[") if len(body) > self.maximum(RequestLimit.BRACKETS) else 0
        self.check(RequestLimit.BRACKETS, brackets)
        return brackets


def too_many_bytes(limit: int) -> TooLarge:
    return _too_large(f"{limit / MIB:g} MiB")


def _too_large(limit: str) -> TooLarge:
    return TooLarge(f"The request is over the limit of {limit}. Send smaller batches, or raise --max-request-mib.")
