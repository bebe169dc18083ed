"""What a failure's type and message tell: its diagnostic code, its status codes, and whether it may be billed."""

import re

from msgspec.structs import replace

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
_CUT_OFF = re.compile(
    r"cancel|time[d ]*out|deadline|abort|connect|GeneratorExit|KeyboardInterrupt|SystemExit|incomplete"
    r"|(?<!to )stream|RemoteProtocol|ReadError|BrokenPipe|ECONNRESET|EPIPE|terminated|socket|fetch failed",
    re.IGNORECASE,
)
# Clients raise these errors after receiving an answer, so the request was billed.
_UNUSABLE_ANSWER = re.compile(r"FinishReason|ValidationError|OutputParser|JSONDecode|JSONParse|NoObjectGenerated")
_HTTP_STATUS = re.compile(r"(?:(?i:(?:error|status)[ _]code\W{1,3}|HTTP )|^(?!\d+ (?!status)[a-z])|\): )([45]\d\d)\b")

UNIT = r"(?:[mµun]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|h|hours?|days?|bytes?|[kKMGT]i?B)\b"
_IS = r"""["']?[ :=(]{1,4}["']?"""
_ENDS = rf"(?![\w/%]|[.,:-]\d|\.[a-z]| {UNIT})"
_COUNTS_NOTHING = r"(?! (?!(?:after|at|error|for|from|in|on|response|status|when|while)s?\b)[a-z])"
_FAILING_STATUS = r"([45]\d\d)"
# A number is a code only where the words around it say so. Each pattern has one group, which is the code.
_NUMBERED = (
    # Error code: 500; exit status 2; returncode=-9; [Errno 111]; SQLSTATE 42P01
    rf"(?i:(?:error|status|exit|return|response|result|http|with)[ _-]?code|(?:exit|return|with)[ _]?status"
    rf"|errno|winerror|sqlstate|signal|rc){_IS}(-?(?:[A-Z]{{1,4}}-?)?\d[\dA-FPa-fx]{{0,9}})",
    # 'code': 504, but not a zip code
    rf"(?<!\w )(?<!_)(?i:code){_IS}(-\d{{1,5}}|\d{{1,4}})",
    # HTTP/1.1 502; HTTP Error 500; status=503
    rf"(?i:http(?:/[\d.]{{1,3}})?(?:[ _]?(?:error|status))?|status){_IS}([1-5]\d\d)",
    # exited with 137; error 28
    rf"(?i:exit(?:ed)?(?: with)?|error) \(?(-?\d{{1,5}}){_COUNTS_NOTHING}",
    # Server error '520 '; An error occurred (504); the gateway returned 502
    rf"(?i:error|occurred|failed|response|returned|answered|responded|too many)(?: with)?(?: a)?"
    rf"{_IS}{_FAILING_STATUS}{_COUNTS_NOTHING}",
    # 500 INTERNAL. {...}; <title>502 Bad Gateway; 520 Server Error
    rf"(?:^|(?<=: )|(?<=[>\[(])){_FAILING_STATUS}(?=\]?:? [A-Z{{<]|, message| (?:status|error)\b)",
)
_NUMBERED_CODE = re.compile(rf"(?<![A-Za-z/?&])(?:{'|'.join(_NUMBERED)}){_ENDS}")


def diagnose(failure: Failure) -> str | None:
    """Returns the failure's diagnostic code, or None if nothing in it is recognised."""
    if failure.code:
        return failure.code
    for code, kind, message in _CODES:
        if (failure.type and kind.search(failure.type)) or message.search(failure.message or ""):
            return code
    return "rate_limited" if failure.http_status == 429 else None


def was_cut_off(failure: Failure) -> bool:
    """True if the provider may have gone on working on the request, rather than refused it."""
    evidence = _CUT_OFF.search(f"{failure.type} {failure.message}") or _UNUSABLE_ANSWER.search(failure.type or "")
    return not failure.http_status and bool(failure.cut_off or evidence)


def http_status_in(*evidence: object) -> int | None:
    """Returns the first 4xx or 5xx status that any of these values mentions."""
    statuses = (_HTTP_STATUS.search(str(text)[:300]) for text in evidence)
    return next((int(found[1]) for found in statuses if found), None)


def codes_in(message: str) -> dict[tuple[int, int], str]:
    """Returns the status and exit codes in a message, keyed by where each begins and ends."""
    return {found.span(found.lastindex or 0): found[found.lastindex or 0] for found in _NUMBERED_CODE.finditer(message)}


def with_message(failure: Failure, message: str | None) -> Failure:
    """Returns the failure with a shortened message, or none. Its diagnostic code and its effect on the bill stay."""
    if failure.message is None:
        return failure
    return replace(failure, message=message, code=diagnose(failure) or "", cut_off=was_cut_off(failure))
