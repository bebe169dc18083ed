"""`import` takes the results of a batch."""

import pytest

from tests.support import answers
from tests.support.batches import AnthropicBatch, GeminiBatch, OpenAiBatch, jsonl


def runs(ledger):
    summaries = (ledger.run_summary(one.run_id) for one in ledger.runs().items)
    return {one.run_id: (one.llm_step_count, one.complete) for one in summaries}


@pytest.mark.parametrize("kind", [OpenAiBatch, AnthropicBatch, GeminiBatch])
def test_a_file_counts_once_under_the_latest_run(kind, cli, ledger, tmp_path):
    batch, file = kind(), tmp_path / "results.jsonl"
    file.write_bytes(jsonl(batch.lines))
    for _ in range(2):
        assert f"Imported {len(batch.lines)} batch results." in cli("import", file).out
    assert list(runs(ledger).values()) == [(3, True)]
    for run in ("a", "b", "a"):
        cli("import", file, "--run", run)
        assert runs(ledger) == {run: (3, True)}
    file.write_bytes(jsonl(batch.lines[:1]))
    cli("import", file, "--run", "c")
    assert runs(ledger) == {"a": (2, True), "c": (1, True)}
    total = ledger.usage().total
    assert (total.estimated_cost_usd, any(dict(total.caveats).values())) == (pytest.approx(3 * batch.line_usd), False)
    assert answers.TEXT not in repr(ledger.task(ledger.run_usage("a").items[0].task_id))


def test_an_old_line_keeps_its_own_time(cli, ledger, tmp_path):
    batch, file = OpenAiBatch([answers.chat()]), tmp_path / "results.jsonl"
    batch.lines[0]["response"]["body"]["created"] = 1_767_225_600
    file.write_bytes(jsonl(batch.lines))
    assert "stay in the run where it filed them" in cli("import", file, "--run", "a").out
    assert ledger.usage(since="2026-01-01", until="2026-01-02").total.llm_step_count == 1


@pytest.mark.parametrize("options", [(), ("--run", "a")])
def test_a_broken_line_is_a_gap_until_the_whole_file_comes(options, cli, ledger, tmp_path):
    batch, file = OpenAiBatch(), tmp_path / "results.jsonl"
    file.write_bytes(jsonl(batch.lines[:1]) + jsonl(batch.lines[1:2])[:200] + b"\n" + jsonl(batch.lines[2:]))
    for _ in range(2):
        assert "line 2" in cli("import", file, *options).err
        assert list(runs(ledger).values()) == [(2, False)]
    file.write_bytes(jsonl(batch.lines))
    cli("import", file, *options)
    assert list(runs(ledger).values()) == [(3, True)]
