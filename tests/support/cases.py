"""The reported cases and the captures of further producers, and what counts as an honest answer to each."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "cases"
_ALL = sorted(f"{path.parent.name}/{path.name}" for path in FOLDER.glob("*/*") if path.is_dir())
AGENTS = [case for case in _ALL if case.startswith("agents/")]
CASES = [case for case in _ALL if case not in AGENTS]
TOKENS = ("total_input_tokens", "total_output_tokens")


def spans_file(case):
    return FOLDER / case / "spans.jsonl"


def expected(case):
    return json.loads((FOLDER / case / "expected.json").read_text())


def flags(summary):
    return {name for name, count in (*summary.gaps, *summary.caveats) if count}


def is_exact(summary, case):
    return all(summary[name] == pytest.approx(value, abs=1e-9) for name, value in expected(case)["summary"].items())


def assert_honest(summary, case):
    """A caveat about money does not excuse wrong tokens, and a lower bound does not excuse too many."""
    known = expected(case)
    if is_exact(summary, case):
        return
    assert known["or_flagged"], summary
    differences = [(summary[name] or 0) - known["summary"][name] for name in TOKENS]
    if max(differences) > 0:
        assert summary.caveats.possible_duplicates
    elif min(differences) < 0:
        assert not summary.complete
    else:
        assert flags(summary)
