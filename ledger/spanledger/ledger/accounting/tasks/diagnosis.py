"""A failure's diagnostic code, from what the client libraries and providers call it."""

import re

from spanledger.ledger.facts import Failure

DEFAULT_CODE = "task_failed"
_NEVER = r"(?!)"

# Each code, with a pattern for the error's type and one for its message. The first match wins.
_CODES = [
    (code, re.compile(kind), re.compile(message, re.IGNORECASE))
    for code, kind, message in (
        ("budget_exceeded", r"^BudgetExceeded", _NEVER),
        ("thought_signature_missing", _NEVER, r"thought[_ ]?signature"),
        (
            "recursion_limit",
            r"GraphRecursionError|MaxTurnsExceeded|LlmCallsLimitExceeded",
            r"recursion limit of \d+|exceed the request_limit",
        ),
        (
            "rate_limited",
            r"RateLimit|ResourceExhausted|Throttling|TooManyRequests|rate_limit",
            r"rate[ _]limit(_error|_exceeded|ed\b| (reached|exceeded))|exceeds? (the|your)[\w ']{0,30} rate limit"
            r"|RESOURCE_EXHAUSTED|too many requests",
        ),
        (
            "context_length_exceeded",
            r"ContextOverflow|ContextWindow",
            r"context[_ ]length[_ ]exceeded|maximum context length|exceeds? (the )?context|prompt is too long"
            r"|input is too long|input token count .{0,40}exceeds|input tokens exceed",
        ),
        ("agent_timeout", r"Timeout|DeadlineExceeded", r"^request timed out|aborted due to timeout"),
    )
]


def diagnose(failure: Failure) -> str | None:
    if failure.code:
        return failure.code
    for code, kind, message in _CODES:
        if (failure.type and kind.search(failure.type)) or message.search(failure.message or ""):
            return code
    return "rate_limited" if failure.http_status == 429 else None
