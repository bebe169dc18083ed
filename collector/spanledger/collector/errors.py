"""Why a whole request is refused for good."""

from spanledger.ledger.errors import BadInput

MAX_REQUEST_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 24
"""Levels of nesting in one attribute's value."""


class Undecodable(BadInput):
    pass


class TooLarge(BadInput):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The request is over the limit of {limit / 2**20:g} MiB. Send smaller batches.")


class TooDeep(Undecodable):
    def __init__(self) -> None:
        super().__init__(f"A value is nested more than {MAX_DEPTH} levels deep.")
