"""Which error messages are one reason, and the way from a reason to its tasks."""

import pytest

from spanledger.ledger import NotFound
from spanledger.ledger.reports.failures import message_pattern
from tests.support.spans import chat, task

WITH_A_CODE = """\
Error code: {}
Request failed with status code {}
status_code: {}, model_name: gpt-5, body: None
{{"error": {{"code": {}, "message": "no"}}}}
{{"statusCode":{},"body":""}}
ClientResponseError(status={})
HTTP Error {}: oops
HTTP {} from upstream
got 'HTTP/1.1 {} Oops'
HTTPError({})
http_status={} after 3 tries
{} Server Error: oops for url: https://a.b/c
{} status code (no body)
{} {{"type":"error"}}
{}, message='oops', url='https://a.b/c'
Error calling model (UNKNOWN): {} UNKNOWN. {{}}
[GoogleGenerativeAI Error]: [{} Oops] no
ResponseError('too many {} error responses')
the gateway returned {}.
upstream responded with a {} after 3 s
API error: {}
API error ({}): oops
Command failed with exit code {}: make
process exited with code {}
worker exited with {}
make: *** [all] Error {}
exit status {}
CompletedProcess(args=['x'], returncode={})
rc={}
killed by signal {}
[Errno {}] Unknown error
[WinError {}] oops
SQLSTATE {}P1
error code E{}
exit code 0xC0000{}
JSON-RPC failed, code: -32{}"""

WITHOUT_A_CODE = """\
{}
{} rows are invalid
{} MB is too large
error: {} rows are invalid
timeout error: {} ms
Error code: 429 - Limit 30000, Used {0}, Requested {0}. Please try again in {0}ms.
the query returned {} rows
too many {} byte chunks
expected 512, got {}
error {} of 900
error at line {}
syntax error: {}:12
no order {}
KeyError: {}
unknown zip code {}
zip_code={}
cannot connect to 10.0.0.1:{}
cannot connect to host='db', port={}
GET https://a.b/status/{0}?code={0}&status={0} timed out
cannot read logs/error {}.txt
exit status 1 after {} s
status: {}.5% done
request {}-e29b-41d4 failed
Max retries exceeded: {} tokens"""


@pytest.mark.parametrize("form", WITH_A_CODE.splitlines())
def test_codes_stay_apart_while_the_rest_folds(form):
    one, same, other = (f"{form.format(code)} (req_{n}abc, {n}.5 s)" for n, code in enumerate((500, 500, 504)))
    assert message_pattern(one) == message_pattern(same) != message_pattern(other)


@pytest.mark.parametrize("form", WITHOUT_A_CODE.splitlines())
def test_a_number_that_only_looks_like_a_code_folds(form):
    assert message_pattern(form.format(500)) == message_pattern(form.format(504))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Request req_8Hx2abc failed after 3 tries", "Request req_Qzzkkaa failed after 12 tries"),
        ("No such file: '/a/my notes.txt'", "No such file: 'b.py'"),
        ("cannot parse src/a.py: line 4", "cannot parse setup.cfg: line 90"),
        ("job 550e8400-e29b-41d4-a716-446655440000 lost", "job 123e4567-e89b-12d3-a456-426614174000 lost"),
        ("[Errno 2] No such file or directory: 'Makefile'", "[Errno 2] No such file or directory: '.gitignore'"),
        ("bad rows [1, 2, 3]", "bad rows [7]"),
        ("timed out after 350 ms.", "timed out after 2 minutes."),
        ("try again in 1m30s", "try again in 1 second"),
        ("1 validation error for Order", "12 validation errors for Order"),
        ("gave up after 1 retry", "gave up after 3 retries"),
        ("<Pool object at 0x7f3a2c> on [::1]:443", "<Pool object at 0x55d0ee> on [::1]:8443"),
        ("no access for org-AbCdEfGhIjKlMnOp", "no access for org-zYxWvUtSrQpOnMlK"),
    ],
)
def test_messages_that_differ_only_in_numbers_ids_or_paths(one, other):
    assert message_pattern(one) == message_pattern(other)


def test_messages_that_differ_in_words():
    assert (
        len({message_pattern(text) for text in ("no key 'name'", "no key 'size'", "disk is full", "disk is slow")}) == 4
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("{'message': 'Bad schema, see https://a.b/c'}", "{'message': 'No credit, see https://a.b/c'}"),
        ("can't parse a/b: it's short", "can't open a/b: it's short"),
    ],
)
def test_a_sentence_that_holds_a_path_is_no_path(one, other):
    assert message_pattern(one) != message_pattern(other)


def test_a_reason_opens_all_its_tasks_and_no_others(send, ledger):
    for run, start, statuses in (("old", 0, [500] * 4), ("other", 50, [504]), ("new", 100, [500, 504] * 3)):
        for n, status in enumerate(statuses):
            own = task(f"{run}-{n}", start + n, error=f"Error code: {status} - request {start + n}")
            send(own, chat(own, start + n, 200, (10**6, 0)), run=run)
    common, rare = ledger.failures().reasons
    assert (common.count, rare.count) == (7, 4)

    pages = [ledger.failures(reason=common.reason_id, limit=3, offset=offset) for offset in (0, 3, 6, 9)]
    assert [[row.subject_path for row in page.tasks] for page in pages] == [
        ["new-0", "new-2", "new-4"],
        ["old-0", "old-1", "old-2"],
        ["old-3"],
        [],
    ]
    assert [(page.task_count, page.reasons) for page in pages] == [(7, [common])] * 4
    assert [run.run_id for run in pages[0].runs] == ["new", "old"]
    in_one_run = ledger.failures("new", reason=rare.reason_id)
    assert (in_one_run.task_count, in_one_run.reasons[0].wasted_cost_usd) == (3, 0.75)
    with pytest.raises(NotFound, match="in the run 'old'"):
        ledger.failures("old", reason=rare.reason_id)


def test_a_reason_names_its_gaps_and_a_run_its_cancelled_tasks(send, ledger):
    failed, cancelled = task("a", error="no"), task("b", error="", more={"error.type": "CancelledError"})
    send(failed, chat(failed, model="home-made"), cancelled, chat(cancelled))
    report = ledger.failures()
    (reason,) = report.reasons
    assert (reason.complete, reason.gaps.unpriced_calls, reason.wasted_tokens) == (False, 1, 110)
    assert (report.runs[0].failed_count, report.runs[0].cancelled_count) == (1, 1)
