"""The agent of docs/ask/spending-less.md, whose sample output must be what the commands print."""

import re
from pathlib import Path

import pytest

from spanledger.instrumentation._requests.exchange import forget_exchanges
from tests.support.caching_provider import CachingProvider
from tests.support.workloads import FAULTS, Workload, perform

PAGE = Path(__file__).parents[2] / "docs/ask/spending-less.md"
SOUND = Workload(conversations=10, files=5, system_words=1_200, file_words=500)
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def is_like(sample, printed):
    """The ids of tool calls are random, so the figures vary a little."""
    ours, theirs = ([float(one.replace(",", "")) for one in NUMBER.findall(line)] for line in (sample, printed))
    return NUMBER.sub("0", sample).split() == NUMBER.sub("0", printed).split() and ours == pytest.approx(
        theirs, rel=0.05
    )


@pytest.mark.databases("sqlite")
def test_the_page_shows_what_the_commands_print(tracing, cli):
    forget_exchanges()
    time, unmarked = FAULTS["time_opens_system"], FAULTS["history_unmarked"]
    with CachingProvider() as provider:
        first, second, mended = (
            perform(SOUND.having(*faults), "anthropic", provider) for faults in ([time, unmarked], [unmarked], [])
        )
    assert tracing.flush()
    commands = (
        ("report", first.run_id),
        ("savings", first.run_id, "--max-waste", "10%"),
        ("savings", second.run_id),
        ("savings", mended.run_id, "--as-model", "claude-haiku-4-5", "--as-tier", "standard", "--as-tier", "batch"),
    )
    printed = "".join(cli(*command).out for command in commands).splitlines()
    samples = "".join(re.findall(r"```text\n(.*?)```", PAGE.read_text(), re.DOTALL)).splitlines()
    assert [line for line in samples if not any(is_like(line, one) for one in printed)] == []
    assert mended.bill_usd < first.bill_usd / 2
