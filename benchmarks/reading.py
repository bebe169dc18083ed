"""What reading requests stores, exports and remembers, and how near its estimates come to real tokenizers.

The tokenizers are those of small open models, and are downloaded from Hugging Face.
"""

import json
import multiprocessing
import random
import sqlite3
import sysconfig
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import httpx
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks.figures import FLAT, Figure, rounded
from benchmarks.totals import check_equal
from benchmarks.workspace import Workspace
from spanledger.instrumentation import instrument, run, task
from tests.support import answers

TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TRIALS = 100
CONVERSATIONS = 12_000

_ROOT = Path(__file__).parents[1]
_URL = "http://127.0.0.1/v1/chat/completions"


def measure(workspace: Workspace) -> Iterator[Figure]:
    with workspace.scratch() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for with_text in (False, True):
            short, long = (
                process.submit(_bytes_of_a_task, folder, steps, with_text).result(600) for steps in (50, 500)
            )
            for what in short:
                name = f"Bytes {what} for a task of 500 steps against 50, {'with' if with_text else 'without'} text"
                yield Figure(name, long[what] / short[what], "x", must=12, detail=f"{long[what] // 500:,} a step")
        for model in TOKENIZERS:
            for kind, errors in process.submit(_errors, model).result(600).items():
                within = sum(one <= 15 for one in errors)
                detail = f"median {rounded(median(errors))}%; {within} of {len(errors)} within 15%"
                name = f"Error of an input's estimate on {kind}, against {model}, at the 90th percentile"
                yield Figure(name, quantiles(errors, n=10)[-1], "%", must=15, detail=detail)
        half_mb, all_mb = process.submit(_remembered_mb, workspace.scaled(CONVERSATIONS)).result(900)
        detail = f"{rounded(all_mb)} MB against {rounded(half_mb)} MB"
        yield Figure("Peak memory after twice the conversations", all_mb / half_mb, "x", must=FLAT, detail=detail)


def _client(answer_to: Callable[[httpx.Request], dict[str, Any]]) -> httpx.Client:
    return httpx.Client(transport=httpx.MockTransport(lambda sent: httpx.Response(200, json=answer_to(sent))))


def _loop(client: httpx.Client, steps: int, question: str) -> None:
    messages = [{"role": "system", "content": "You read files. " * 100}, {"role": "user", "content": question}]
    for step in range(steps):
        asked = client.post(_URL, json={"model": "gpt-5-mini", "messages": messages}).json()["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": f"line {step}\n" * 100}
        messages += [asked, result]


def _bytes_of_a_task(folder: Path, steps: int, with_text: bool) -> dict[str, int]:
    path, provider, exporter = folder / f"{steps}-{with_text}.db", TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = instrument(path, content=with_text, export_content=with_text, tracer_provider=provider)
    empty = _used_bytes(path)
    with run("steps"), task():
        _loop(_client(lambda _: answers.chat(tool="read")), steps, "Read them all.")
    check_equal("flushed", tracing.flush(), True)
    check_equal("tool calls", tracing.ledger.run_summary("steps").tool_call_count, steps - 1)
    tracing.shutdown()
    return {"stored": _used_bytes(path) - empty, "exported": encode_spans(exporter.get_finished_spans()).ByteSize()}


def _used_bytes(path: Path) -> int:
    """The bytes of all rows and index entries. The file grows by whole pages, which would hide a short task."""
    with closing(sqlite3.connect(path)) as database:
        used: int = database.execute("SELECT sum(payload) FROM dbstat").fetchone()[0]
        return used


def _texts(chance: random.Random) -> dict[str, Callable[[], str]]:
    """Pieces of 1 to 8 kB of this project's docs, of Python's library, and of the test cases' JSON."""

    def pieces_of(files: list[Path]) -> Callable[[], str]:
        texts = [text for path in sorted(files) if len(text := path.read_text()) > 1000]

        def piece() -> str:
            text, chars = chance.choice(texts), chance.randint(1000, 8000)
            return text[chance.randint(0, max(len(text) - chars, 0)) :][:chars]

        return piece

    return {
        "prose": pieces_of(list(_ROOT.glob("docs/*/*.md"))),
        "code": pieces_of(list(Path(sysconfig.get_path("stdlib")).glob("*.py"))),
        "JSON": pieces_of(list(_ROOT.glob("tests/cases/*/*/*.json*"))),
    }


def _errors(model: str) -> dict[str, list[float]]:
    """In each trial, a new model answers ten calls of all three kinds, and then one call of each kind times out."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer, chance = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")), random.Random(7)
    texts = _texts(chance)

    def tokens_of(text: str) -> int:
        return len(tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n").ids)

    def answer_to(sent: httpx.Request) -> dict[str, Any]:
        body = json.loads(sent.content)
        if body["stream"]:
            raise httpx.ReadTimeout("scripted")
        usage = {"prompt_tokens": tokens_of(body["messages"][0]["content"]), "completion_tokens": 1}
        return answers.chat() | {"usage": usage}

    def ask(name: str, text: str, *, times_out: bool) -> None:
        with suppress(httpx.ReadTimeout):
            client.post(
                _URL, json={"model": name, "stream": times_out, "messages": [{"role": "user", "content": text}]}
            )

    client, errors = _client(answer_to), {kind: list[float]() for kind in texts}
    tracing = instrument(database=None)
    for trial in range(TRIALS):
        for number in range(10):
            ask(name := f"gpt-5-mini-{trial}", list(texts.values())[number % 3](), times_out=False)
        for kind, piece in texts.items():
            with task() as current:
                ask(name, text := piece(), times_out=True)
            errors[kind].append(abs(current._spend.missing_tokens / tokens_of(text) - 1) * 100)
    tracing.shutdown()
    return errors


def _remembered_mb(conversations: int) -> tuple[float, float]:
    """Each conversation has two requests, and leaves a tool call unanswered."""
    tracing, client, peaks = instrument(database=None), _client(lambda _: answers.chat(tool="read")), []
    tracemalloc.start()
    for number in range(conversations):
        with task():
            _loop(client, 2, f"Read file {number}.")
        if number + 1 in (conversations // 2, conversations):
            peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
    tracemalloc.stop()
    tracing.shutdown()
    return peaks[0], peaks[-1]
