"""Files as people have them, and files that cannot be read."""

import csv
import gzip
import io
import json
import re

import pytest

from spanledger.ledger import BadInput
from spanledger.ledger.pricing.catalogue import bundled_table
from spanledger.ledger.reconciling import limits
from spanledger.ledger.reconciling.exports.openai import parse_line_item
from spanledger.ledger.reconciling.lines import token_kind_in
from spanledger.ledger.reconciling.model_keys import match_model_names
from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing import openrouter_exports as openrouter
from tests.support.billing.recorded import DAYS, MINI, ROUTED, SONNET, bill_of, billed, verdicts
from tests.support.provider import Usage

USAGE = Usage(123_456, 7_890, cached_input_tokens=20_480)
BILL = bill_of(*(billed(model, day, USAGE) for model in (MINI, SONNET, ROUTED) for day in range(3)))
OPENAI_COSTS = openai.csv_download(openai.COST_HEADERS["2026-09"], openai.buckets(BILL, "costs", DAYS))
CSV_FILES = [
    openai.csv_download(openai.USAGE_HEADERS["2026-10"], openai.buckets(BILL, "completions", DAYS)),
    OPENAI_COSTS,
    anthropic.console_usage(BILL),
    anthropic.console_costs(BILL),
    openrouter.requests_csv(BILL),
]


def rewritten(text, change=str, order=list, **dialect):
    saved = io.StringIO()
    csv.writer(saved, **dialect).writerows(order(map(change, row)) for row in csv.reader(io.StringIO(text)))
    return saved.getvalue()


def german(cell):
    if re.fullmatch(r"[\d.]+", cell):
        return f"{float(cell):,.8f}".rstrip("0").rstrip(".").translate(str.maketrans(",.", ".,"))
    return re.sub(r"^(\d{4})-(\d\d)-(\d\d)(?=$| )", r"\3.\2.\1", cell)


def excel(cell):
    """Excel shortens long numbers, and keeps only the minutes and seconds of a time that has a fraction."""
    if re.fullmatch(r"\d{10}", cell):
        return f"{int(cell):.2E}"
    cell = re.sub(r"^\d{4}-\d\d-\d\d \d\d:(\d\d:\d\d\.\d)\d\d$", r"\1", cell)
    return re.sub(r"^(\d{4})-(\d\d)-(\d\d)$", r"\2/\3/\1", cell)


SAVED_AGAIN = {
    "German": lambda text: rewritten(text, german, delimiter=";").encode("cp1252", "replace"),
    "Excel": lambda text: rewritten(text, excel).encode("utf-8-sig"),
    "Unicode text": lambda text: rewritten(text, delimiter="\t").encode("utf-16"),
    "columns moved and quoted": lambda text: rewritten(text, order=lambda row: [*row][::-1], quoting=csv.QUOTE_ALL),
    "title and total": lambda text: f"December,,\n\n{text},,,\nTotal,,12.5\n",
}


@pytest.mark.parametrize("save", SAVED_AGAIN.values(), ids=SAVED_AGAIN)
def test_a_file_that_a_spreadsheet_saved_again_reads_the_same(save, record, reconcile):
    record(*BILL)
    found = reconcile(*map(save, CSV_FILES))
    assert [(row.day, row.billed.input_tokens, row.verdict) for row in found.rows] == [
        (day, 123_456, "match") for day in DAYS for _ in range(3)
    ]
    assert [row.billed.cost_usd for row in found.rows[:3]] == [0.44, 0.042036, 0.144474]


def test_json_may_hold_several_pages_and_amounts_as_text(reconcile):
    first, second, third = openai.buckets(bill_of(billed(), billed(day=1)), "costs", DAYS)
    first["results"][0]["amount"]["value"] = "0.025000000000000000000000000000000000"
    third["results"] = [openai.cost_result(MINI, 0) | {"amount": {"value": "0E-6176", "currency": "usd"}}]
    pages = [openai.page([first], "next"), openai.page([second, third])]
    assert reconcile(pages).billed_usd == reconcile("\n".join(map(json.dumps, pages))).billed_usd == 0.09


FIRST_PAGES = [
    openai.page(openai.buckets(BILL, "costs", DAYS), "next"),
    anthropic.page(anthropic.admin_buckets(BILL, "usage", DAYS), "next"),
    anthropic.page(anthropic.analytics_rows(BILL, "cost", DAYS), "next"),
]
BAD_FILES = [
    *((page, r"file-1 is one page of several \(has_more is true\)") for page in FIRST_PAGES),
    (OPENAI_COSTS.replace(",usd,", ",eur,"), "file-1, line 2: the currency is 'eur'"),
    (
        json.dumps(anthropic.page(anthropic.admin_buckets(BILL, "cost", DAYS))).replace("USD", "JPY"),
        "currency is 'JPY'",
    ),
    ("name,price\ntea,3\n", "not an export that spanledger knows: its first line has name, price"),
    ({"resourceSpans": []}, "not a page of a provider's usage or costs"),
    ({"error": {"message": "Invalid key"}}, "holds the provider's error message"),
    ('{"data": [', "not valid JSON"),
    ("", "file-1 is empty"),
    (gzip.compress(b"a"), "file-1 is compressed"),
    (b"PK\x03\x04", "Save it as CSV"),
    (CSV_FILES[3].partition("\n")[0], "has no rows"),
    (CSV_FILES[3].replace("0.31", "lots"), "line 2: cost_usd 'lots' is not a number"),
    (CSV_FILES[3].replace("0.31", "NaN"), "is not a number"),
    (CSV_FILES[2].replace(",7890,", ",-7890,"), "usage_output_tokens '-7890' is not a count"),
    (CSV_FILES[2].replace("2026-12-1", "1/2/202"), "could have the day or the month first"),
    (CSV_FILES[2][:-30], "the file is cut off"),
    ("usage_date_utc,model,cost_usd\n" + "".join(f"2026-12-14,m{n},1\n" for n in range(2001)), "2,000 models"),
    (CSV_FILES[2] * 2, "a second header"),
    (CSV_FILES[2].replace("usage_output_tokens", "other"), "has no usage_output_tokens"),
]


def test_a_file_that_cannot_be_read_gets_a_message_that_names_the_cause(reconcile):
    for file, message in BAD_FILES:
        with pytest.raises(BadInput, match=message):
            reconcile(file)


def test_a_path_is_read_unless_it_is_missing_or_too_large(ledger, tmp_path):
    path = tmp_path / "costs.csv"
    with pytest.raises(BadInput, match=r"costs\.csv cannot be read: No such file"):
        ledger.reconcile(path)
    path.write_text(CSV_FILES[3], encoding="utf-8")
    assert ledger.reconcile(path).billed_usd == ledger.reconcile([str(path)]).billed_usd == 1.32
    with path.open("ab") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(BadInput, match="larger than 64 MiB"):
        ledger.reconcile(path)


@pytest.mark.parametrize(
    ("provider", "in_export", "in_ledger", "are_one"),
    [
        ("anthropic", "Claude Haiku 3.5", "claude-3-5-haiku-20241022", True),
        ("anthropic", "Claude Sonnet 4.5", "claude-sonnet-4-5", True),
        ("anthropic", "Claude Opus 4", "claude-opus-4-0", True),
        ("anthropic", "Claude 3 Opus", "claude-3-opus-latest", True),
        ("anthropic", "Claude 3.5 Sonnet 2024-10-22", "claude-3-5-sonnet-20241022", True),
        ("anthropic", "Claude 3.5 Sonnet 2024-06-20", "claude-3-5-sonnet-20241022", False),
        ("anthropic", "Claude Sonnet 4", "claude-sonnet-4-5-20250929", False),
        ("openai", "gpt-5_1-2025-11-13", "gpt-5.1", True),
        ("openai", "gpt-4o-2024-05-13", "gpt-4o-2024-11-20", False),
        ("openai", "gpt-5-2025-08-07", "gpt-5-mini", False),
        ("openai", "whisper", "whisper-1", True),
        ("openai", "ft-gpt-4.1-mini-2025-04-14", "ft:gpt-4.1-mini-2025-04-14:shop::abc", True),
        ("openai", "gpt-4.1-mini-2025-04-14", "ft:gpt-4.1-mini-2025-04-14:shop::abc", False),
        ("openrouter", "deepseek/deepseek-v4-flash-20260731", "deepseek/deepseek-v4-flash:nitro", True),
    ],
)
def test_names_meet_only_if_they_are_of_one_model(provider, in_export, in_ledger, are_one):
    keys = match_model_names(provider, [in_export], [in_ledger], {}, bundled_table())
    assert (keys[in_export] == keys[in_ledger]) == are_one


def test_a_name_that_matches_nothing_is_shown(record, reconcile):
    record(*BILL.of(day=DAYS[0]))
    found = reconcile(anthropic.console_costs(BILL.of(day=DAYS[0])).replace("Sonnet 4.5", "Limerick 9"))
    assert verdicts(found) == {(0, "Claude Limerick 9"): "calls_missing", (0, SONNET): "calls_extra"}
    assert "matches no model" in found.rows[0].next_step


@pytest.mark.parametrize(
    ("line_item", "read"),
    [
        ("gpt-6.3-astra, input_tokens", ("model", "gpt-6.3-astra", "input", None)),
        ("batch api | gpt-5-mini, cached input", ("model", "gpt-5-mini", "cache_read", "batch")),
        ("priority | gpt-realtime audio, output, long context", ("model", "gpt-realtime", "output", "priority")),
        ("gpt-6-luna, cache writes", ("model", "gpt-6-luna", "cache_write", None)),
        ("text-embedding-3-large", ("model", "text-embedding-3-large", "input", None)),
        ("file search tool calls", ("file_search", None, None, None)),
    ],
)
def test_openais_line_items_are_taken_apart(line_item, read):
    assert parse_line_item(line_item, None, None) == read


TOKEN_KINDS = {
    "input": ("input", "uncached_input_tokens", "input_no_cache", "Input (no cache)", "non-cached input"),
    "cache_read": ("cached input", "input_cached", "cache_read_input_tokens", "input_cache_read"),
    "cache_write": ("input_cache_write_30m", "cache_creation.ephemeral_5m_input_tokens"),
    "output": ("output", "output_tokens"),
    None: ("audio", None),
}


@pytest.mark.parametrize(("kind", "spellings"), TOKEN_KINDS.items())
def test_each_providers_words_for_a_kind_of_token(kind, spellings):
    assert set(map(token_kind_in, spellings)) == {kind}
