"""How a task or a sub-agent ended (rules 8 and 9)."""

from msgspec import Struct

from spanledger.ledger.diagnosis import DEFAULT_CODE, diagnose
from spanledger.ledger.facts import Fact, Failure, TaskEnd

STATUSES = ("open", "completed", "failed", "skipped", "cancelled", "interrupted")
_CANCELLATIONS = (
    "CancelledError",
    "Cancelled",
    "GeneratorExit",
    "KeyboardInterrupt",
    "AbortError",
    "NodeCancelledError",
)
_NO_TASK_END = TaskEnd()


class TaskOutcome(Struct, gc=False):
    status: str = "open"
    ended_ns: int | None = None
    duration_ms: int | None = None
    error_type: str | None = None
    error_message: str | None = None
    diagnostic_code: str | None = None
    skip_reason: str | None = None


def status_after(failure: Failure | None) -> str:
    return "completed" if failure is None else "cancelled" if failure.type in _CANCELLATIONS else "failed"


def outcome_of(
    own_spans: list[Fact], *, agent_failure: Failure | None, call_failure: Failure | None, interrupted: bool
) -> TaskOutcome:
    """Judges a task by `own_spans`, its outermost spans. It has one, unless its trace has several entry points."""
    last = max(own_spans, key=lambda span: (span.end_ns, span.span_id))
    declared = last.task_end or _NO_TASK_END
    if declared.is_under_way:
        return TaskOutcome()
    failure = last.failure
    status = declared.status if declared.status in STATUSES[1:] else None
    if status is None:
        # An application's request span often ends well although its agent did not.
        failure = failure or (None if declared.is_workflow else agent_failure)
        status = status_after(failure)
    if status == "completed" and interrupted:
        status = "interrupted"
    duration_ms = declared.wall_time_ms
    if duration_ms is None:
        duration_ms = (last.end_ns - min(span.start_ns for span in own_spans) + 500_000) // 1_000_000
    outcome = TaskOutcome(status, last.end_ns, duration_ms, skip_reason=declared.skip_reason)
    if status in ("failed", "cancelled"):
        # A root span often says only that it failed, and leaves the reason to what failed last below it.
        told = (one for one in (failure, agent_failure, call_failure) if one and _tells_why(one))
        failure = next(told, failure or Failure())
        outcome.error_type, outcome.error_message = failure.type, failure.message
        outcome.diagnostic_code = declared.diagnostic_code
        if status == "failed" and not outcome.diagnostic_code:
            outcome.diagnostic_code = diagnose(failure) or declared.default_diagnostic_code or DEFAULT_CODE
    return outcome


def _tells_why(failure: Failure) -> bool:
    """True if the failure gives a reason. A status code as its type does not, but a removed message's `code` does."""
    return bool(failure.message or failure.code is not None or (failure.type and not failure.type.isdigit()))
