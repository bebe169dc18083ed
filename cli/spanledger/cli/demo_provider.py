"""The demo's stand-in for OpenAI, on loopback. It lists a folder, reads a file and answers, at 4 characters a token.

Like OpenAI, it reads from a cache whatever prefix an earlier request had.
"""

import json
import posixpath
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from typing import Any, Self

DAY_S = 86_400
USD_PER_MILLION = {"input": 0.25, "cached input": 0.025, "output": 2.0}

MODEL = "gpt-5-mini"
REQUEST_PREFIX = "Summarise this file: "
REFUSE_MARK = "SIMULATE-RATE-LIMIT"
"""A file that begins with this is refused half-way, so that the sample has a failure to show."""
BROOD_MARK = "SIMULATE-A-LONG-THOUGHT"
"""A file that begins with this makes the model think for so long that the task's budget stops its next step."""

_CACHE_BLOCK_CHARS, _FEWEST_CACHED_TOKENS = 4 * 128, 1024

_Json = dict[str, Any]


class ScriptedBill:
    """The provider's own record of what it charged, which it gives out as OpenAI's API would."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._charges: list[tuple[int, Mapping[str, Any]]] = []

    def charge(self, usage: Mapping[str, Any]) -> None:
        self._charges.append((int(time.time()) // DAY_S * DAY_S, usage))

    def exports(self) -> list[tuple[str, bytes]]:
        """The usage export and the cost export, each with a name. There are none before the first request."""
        days: dict[int, Counter[str]] = defaultdict(Counter)
        for day, usage in self._charges:
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            tokens = (usage["prompt_tokens"] - cached, cached, usage["completion_tokens"])
            days[day].update(dict(zip(USD_PER_MILLION, tokens, strict=True)), requests=1)
        reports = {"its usage": self._usage, "its costs": self._costs} if days else {}
        return [(name, _page({day: report(used) for day, used in days.items()})) for name, report in reports.items()]

    def _usage(self, used: Counter[str]) -> list[dict[str, Any]]:
        result = {
            "model": self._model,
            "num_model_requests": used["requests"],
            "input_tokens": used["input"] + used["cached input"],
            "input_cached_tokens": used["cached input"],
            "output_tokens": used["output"],
        }
        return [result]

    def _costs(self, used: Counter[str]) -> list[dict[str, Any]]:
        return [
            {"line_item": f"{self._model}, {kind}", "amount": {"value": used[kind] * rate / 1e6, "currency": "usd"}}
            for kind, rate in USD_PER_MILLION.items()
        ]


def _page(results: Mapping[int, list[dict[str, Any]]]) -> bytes:
    buckets = [{"start_time": day, "end_time": day + DAY_S, "results": some} for day, some in results.items()]
    return json.dumps({"object": "page", "data": buckets, "has_more": False}).encode()


def _tokens(value: object) -> int:
    return len(json.dumps(value)) // 4 + 1


class _PromptCache:
    def __init__(self) -> None:
        self._prefixes: set[int] = set()

    def read_and_write(self, prompt: str) -> int:
        """Returns the tokens that were read."""
        blocks = range(_CACHE_BLOCK_CHARS, len(prompt) + 1, _CACHE_BLOCK_CHARS)
        prefixes = list(accumulate((prompt[end - _CACHE_BLOCK_CHARS : end] for end in blocks), _chained, initial=0))[1:]
        tokens = len(self._prefixes.intersection(prefixes)) * _CACHE_BLOCK_CHARS // 4
        self._prefixes.update(prefixes)
        return tokens if tokens >= _FEWEST_CACHED_TOKENS else 0


def _chained(digest: int, block: str) -> int:
    return hash((digest, block))


def _broods(messages: list[_Json]) -> bool:
    return str(messages[-1]["content"]).startswith(BROOD_MARK)


def _next_message(messages: list[_Json]) -> _Json:
    path = next(one["content"] for one in messages if one["role"] == "user").removeprefix(REQUEST_PREFIX)
    results = [one["content"] for one in messages if one["role"] == "tool"]
    if len(results) >= 2 and not _broods(messages):
        lines = [line.strip() for line in results[1].splitlines() if line.strip()] or [""]
        return {"role": "assistant", "content": f"{path} has {len(lines)} lines of text. It begins: {lines[0][:120]}"}
    name, target = ("read_file", path) if len(results) == 1 else ("list_folder", posixpath.dirname(path) or ".")
    target = ".." if len(results) > 1 else target
    function = {"name": name, "arguments": json.dumps({"path": target})}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": f"call_{uuid.uuid4().hex[:20]}", "type": "function", "function": function}],
    }


def _completion(request: _Json, cache: _PromptCache) -> _Json:
    messages = request["messages"]
    message = _next_message(messages)
    prompt, reasoning = _tokens([request.get("tools"), messages]), 2_500 if _broods(messages) else 32
    cached = cache.read_and_write(json.dumps([request.get("tools"), messages]))
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex[:24]}",
        "object": "chat.completion",
        "model": MODEL,
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        ],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": _tokens(message) + reasoning,
            "total_tokens": prompt + _tokens(message) + reasoning,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        },
    }


class _Handler(BaseHTTPRequestHandler):
    server: "ScriptedProvider"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        refused = str(request["messages"][-1]["content"]).startswith(REFUSE_MARK)
        error = {"error": {"message": "Rate limit reached (simulated).", "code": "rate_limit_exceeded"}}
        answer: _Json = error if refused else _completion(request, self.server.cache)
        if not refused:
            self.server.bill.charge(answer["usage"])
        body = json.dumps(answer).encode()
        self.send_response(429 if refused else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class ScriptedProvider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bill, self.cache = ScriptedBill(MODEL), _PromptCache()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Prints nothing, since an error here only means that a client timed out and left."""
