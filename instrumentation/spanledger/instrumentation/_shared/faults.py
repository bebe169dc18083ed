"""Our own faults and warnings go to the log, and never into the application."""

import logging

from spanledger.instrumentation._shared.runtime import runtime

logger = logging.getLogger("spanledger")

_reported: set[str] = set()


class contain_faults:
    """The one guard that keeps our faults out of the application, and logs the first of each kind.

    It is a class, which is quicker than `@contextmanager`, because every span passes through it three times.
    """

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or runtime.raise_internal_errors:
            return False
        if self._doing not in _reported:
            _reported.add(self._doing)
            logger.error("spanledger failed while %s. The application is not affected.", self._doing, exc_info=error)
        return True


def warn_once(message: str, *values: object, topic: str | None = None) -> None:
    """Log a warning once per process for each topic. The topic defaults to the message."""
    if (topic := topic or message) not in _reported:
        _reported.add(topic)
        logger.warning(message, *values)
