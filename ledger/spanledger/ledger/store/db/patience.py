"""Waiting for a busy database for much longer than one lock wait."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from spanledger.ledger.errors import StoreBusy

T = TypeVar("T")

logger = logging.getLogger("spanledger")

PATIENCE_S = 600.0  # longer than PostgreSQL lets a frozen process keep its locks
NOTICE_AFTER_S = 4.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


def outlasting(job: Callable[[], T], patience_s: float = PATIENCE_S) -> T:
    """Runs the job, and again while the database is busy. The job must be safe to repeat.

    One long wait would hold up all who queue behind it. They have their turn in the pauses between short ones.
    """
    began, pause_s, has_said_so = time.monotonic(), _FIRST_PAUSE_S, False
    while True:
        try:
            return job()
        except StoreBusy as error:
            waited_s = time.monotonic() - began
            if waited_s >= patience_s:
                raise
            if waited_s >= NOTICE_AFTER_S and not has_said_so:
                logger.warning("Waiting up to %.0f seconds for a busy database (%s).", patience_s, error)
                has_said_so = True
        time.sleep(pause_s)
        pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
