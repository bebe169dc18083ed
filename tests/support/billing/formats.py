"""Every form in which a bill can be downloaded or saved."""

import json
from dataclasses import dataclass

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing import openrouter_exports as openrouter


@dataclass
class Format:
    seller: str
    texts: list[str]
    has_usage: bool = True
    has_costs: bool = True
    by_model: bool = True

    @property
    def files(self):
        """The texts as files, under names that do not tell their format."""
        return [(f"file-{number}", text.encode()) for number, text in enumerate(self.texts)]


def all_formats(bill, days):
    return {
        **{f"OpenAI {name}": one for name, one in _of_openai(bill, days)},
        **{f"Anthropic {name}": one for name, one in _of_anthropic(bill, days)},
        "OpenRouter CSV": Format("openrouter", [openrouter.requests_csv(bill)]),
        "OpenRouter earlier CSV": Format(
            "openrouter", [openrouter.requests_csv(bill, openrouter.HEADER.rpartition(",")[0])]
        ),
        "OpenRouter API": Format("openrouter", [json.dumps(openrouter.activity(bill))]),
    }


def _of_openai(bill, days):
    usage, costs = (openai.buckets(bill, report, days) for report in ("completions", "costs"))
    for when, header in openai.USAGE_HEADERS.items():
        yield f"usage CSV {when}", Format("openai", [openai.csv_download(header, usage)], has_costs=False)
    for when, header in openai.COST_HEADERS.items():
        yield f"cost CSV {when}", Format("openai", [openai.csv_download(header, costs)], "quantity" in header)
    pair = [openai.csv_download(openai.USAGE_HEADERS["2025-10"], usage)]
    yield "both CSVs", Format("openai", [*pair, openai.csv_download(openai.COST_HEADERS["2025-10"], costs)])
    totals = [
        openai.csv_download(header, openai.buckets(bill, report, days, ()))
        for header, report in (
            (openai.USAGE_HEADERS["2026-10"], "completions"),
            (openai.COST_HEADERS["2026-09"], "costs"),
        )
    ]
    yield "ungrouped CSVs", Format("openai", totals, by_model=False)
    yield "JSON downloads", Format("openai", [openai.json_download(usage), openai.json_download(costs)])
    yield "API pages", Format("openai", [*_two_pages(openai.page, usage), *_two_pages(openai.page, costs)])


def _of_anthropic(bill, days):
    for when, header in anthropic.USAGE_HEADERS.items():
        yield f"token CSV {when}", Format("anthropic", [anthropic.console_usage(bill, header)], has_costs=False)
    for when, header in anthropic.COST_HEADERS.items():
        yield f"cost CSV {when}", Format("anthropic", [anthropic.console_costs(bill, header)], has_usage=False)
    yield "both CSVs", Format("anthropic", [anthropic.console_usage(bill), anthropic.console_costs(bill)])
    for name, data_of in (("Admin API", anthropic.admin_buckets), ("Analytics API", anthropic.analytics_rows)):
        pages = [
            text for report in ("usage", "cost") for text in _two_pages(anthropic.page, data_of(bill, report, days))
        ]
        yield name, Format("anthropic", pages)


def _two_pages(page, data):
    half = len(data) // 2
    return [json.dumps(page(data[:half], "page_2")), json.dumps(page(data[half:]))]
