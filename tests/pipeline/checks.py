"""What the pipeline's tests share: sending load, and comparing a run with what is known to have been spent."""

import os
import subprocess
import sys

from tests.support import load
from tests.support.programs import PATIENCE_S, ROOT, post_spans, samples


def deliver(target, bodies, **options):
    """To a server or a Collector, retrying as an exporter would."""
    return load.send(f"{target.url}/v1/traces", bodies, timeout=PATIENCE_S, **options)


def post_once(target, body):
    return post_spans(target.url, body)


def summary_of(server, run_id):
    return server.get(f"/api/runs/{run_id}/usage/summary")


def metrics_of(server):
    return {
        sample.name.removeprefix("spanledger_").removesuffix("_total"): sample.value
        for sample in samples(f"{server.url}/metrics")
    }


def run_python(*arguments, env=None, launcher=()):
    command = [*launcher, sys.executable, *map(str, arguments)]
    env = {**os.environ, **(env or {})}
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert result.returncode == 0, result.stderr
    return result


def assert_equals_load(summary, totals):
    known = {
        "task_count": totals.traces,
        "completed_count": totals.traces,
        "llm_step_count": totals.llm_calls,
        "tool_call_count": totals.tool_calls,
        "total_input_tokens": totals.input_tokens,
        "total_output_tokens": totals.output_tokens,
        "cached_input_tokens": totals.cache_read_tokens,
        "complete": True,
    }
    _assert_has(summary, known)


def assert_equals_bill(summary, provider, **more):
    bill = provider.totals
    assert bill["model_calls"], "nothing was billed"
    known = {
        "llm_step_count": bill["model_calls"],
        "total_input_tokens": bill["input_tokens"],
        "total_output_tokens": bill["output_tokens"],
        "cached_input_tokens": bill["cached_input_tokens"],
        "reasoning_tokens": bill["reasoning_tokens"],
        "complete": True,
    }
    _assert_has(summary, known | more)


def _assert_has(summary, known):
    differences = {name: (summary[name], value) for name, value in known.items() if summary[name] != value}
    assert not differences, f"(ledger, truth): {differences}; gaps: {summary['gaps']}"
