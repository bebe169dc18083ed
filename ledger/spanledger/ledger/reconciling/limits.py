"""The files that a reconciliation accepts, and the limits on their size. The API imports this without the rest."""

import os

from spanledger.ledger.errors import BadInput

PathOrContent = str | os.PathLike[str] | tuple[str, bytes]
"""A path, or a name with the content."""

MAX_FILES = 400
MAX_BYTES = 64 * 2**20
"""The size of all files together."""
MAX_ROWS = 1_000_000
"""The rows of one file."""
MAX_PAGES = 2_000
MAX_MODELS = 2_000
"""Each model may be looked up in the price list, which takes milliseconds."""
MAX_RESULT_ROWS = 50_000
"""The result has a row for each day and model."""


def too_large() -> BadInput:
    return BadInput(f"The files are larger than {MAX_BYTES // 2**20} MiB together. Reconcile a shorter period.")
