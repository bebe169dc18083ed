"""What is left of an error's message without its values."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from spanledger.ledger.privacy.error_text import MAX_KEPT_CHARS, NearbyText, without_values
from spanledger.ledger.reports.failures import message_pattern
from tests.ledger.test_failure_reasons import WITH_A_CODE, WITHOUT_A_CODE

AROUND = [
    "The buyer wants a refund because the order is late",
    "{'name': 'zebracorn'}",
    "Is there any data for it?",
    "orders",
]


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("conveyor jammed", "conveyor jammed"),
        ("jane likes green teapots best of all", "…"),
        ("no such table: orders", "no such table: …"),
        ("Maria has measles", "…"),
        ("Card declined for maria okonkwo", "Card declined for …"),
        ("cannot reach https://zebracorn.clinic.example/x", "cannot reach …"),
        ("KeyError: 'choices'", "KeyError: 'choices'"),
        (
            "Error code: 400 - We could not parse the JSON body, jane",
            "Error code: 400 - We could not parse the JSON body, …",
        ),
        ("zebracorn's order not found", "… order not found"),
        ("no such bucket zebracorn-eu", "no such bucket …"),
        ("cannot reach https://zebracorn-eu.example/x", "cannot reach …"),
        ("no such customer zebracorn", "no such customer …"),
        ("customer Ada Lovelace not found", "customer … not found"),
        ("cannot parse The buyer wants a refund", "cannot parse …"),
        ("cannot answer is there any data", "cannot answer …"),
        ("bad reply: jane likes teapots", "bad reply: …"),
        ("card 4111 1111 1111 1111 declined", "card … declined"),
        ("no route to ada@example.com", "no route to …"),
        ("bad row {'name': 'Eve'} in batch", "bad row …"),
        ("bad rows ['Eve', 'Bob']", "bad rows […]"),
        ("bad value name=eve, age=41", "bad value name=…, age=…"),
        ("no key 'the dogs' bone'", "no key …"),
        ("bad value user2='eve van dyke'", "bad value …=…"),
        ("no key “eve smith”", "no key …"),
        ("无法处理 张三的请求", "…"),
        ("KeyError('eve')", "KeyError(…)"),
        ("[Errno 2] No such file or directory: '/home/eve/x.txt'", "[Errno 2] No such file or directory: …"),
        (
            "Command '['sh', 'eve.sh']' returned non-zero exit status 137.",
            "Command … returned non-zero exit status 137.",
        ),
        ("404 Not Found for url: https://u:pw@a.example/eve?q=tea", "404 Not Found for url: https://a.example/…"),
        ("timed out after 350 ms", "timed out after 350 ms"),
        (
            """RateLimitError("Error code: 429 - {'error': {'message': 'Slow down.', 'type': 'rate_limit_error'}}")""",
            "RateLimitError: Error code: 429 - Slow down. (rate_limit_error)",
        ),
        ("Error code: 400 - {'error': {'message': 'Flagged: jane likes teapots'}}", "Error code: 400 - …"),
    ],
)
def test_where_all_the_text_is_known(message, kept):
    assert without_values(message, NearbyText(AROUND, is_whole=True)) == kept


@pytest.mark.parametrize(
    ("message", "written", "kept"),
    [
        ("warehouse offline", [], "warehouse offline"),
        ("no such customer jane", [], "no such customer …"),
        ("jane likes green teapots", [], "…"),
        ("jane", [], "…"),
        ("Jane okonkwo declined", [], "… declined"),
        ("bad answer: Your payment was declined", ["bad answer: "], "bad answer: …"),
        ("bad city: orders", ["bad city: "], "bad city: …"),
        ("jane is offline", [" is offline"], "… is offline"),
        ("conveyor rejected it is not valid today", ["conveyor rejected ", " today"], "conveyor rejected … today"),
        ("shelving failed: [Errno 111] Connection refused", ["shelving failed: "], None),
    ],
)
def test_where_the_text_is_out_of_sight(message, written, kept):
    assert without_values(message, NearbyText(), written=written) == (kept or message)


def reason_of(message):
    return message_pattern(without_values(message, NearbyText(is_whole=True)))


@pytest.mark.parametrize("form", WITH_A_CODE.splitlines())
def test_codes_still_tell_reasons_apart(form):
    one, same, other = (f"{form.format(code)} (req_{n}abc)" for n, code in enumerate((500, 500, 504)))
    assert reason_of(one) == reason_of(same) != reason_of(other)


@pytest.mark.parametrize("form", WITHOUT_A_CODE.splitlines())
def test_other_numbers_still_do_not(form):
    assert reason_of(form.format(500)) == reason_of(form.format(504))


PIECES = st.sampled_from([*"'\"`{}[]()<>:=,.-\n\\ ", ": ", " - ", "Error", "failed", " code 500", "http://", "é", "7"])


@given(st.lists(PIECES).map("".join), st.lists(PIECES).map("".join), st.booleans(), st.booleans())
def test_a_word_of_the_text_never_survives(before, after, is_whole, is_written):
    assume(not (before[-1:].isalnum() or after[:1].isalnum()))  # that would make it another word
    assume(not re.match(r"[\w.]*Error", after))  # and that the name of the error's type, which is always kept
    around, written = NearbyText(["tell zebracorn now"], is_whole=is_whole), [before, after] if is_written else []
    kept = without_values(f"{before}zebracorn{after}", around, written=written)
    assert "zebracorn" not in kept
    assert len(kept) < 2 * MAX_KEPT_CHARS
