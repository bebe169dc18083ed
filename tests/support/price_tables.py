"""Variants of the bundled price table, and a loopback server that publishes them."""

import json
import threading
from dataclasses import replace
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pydantic_core

from spanledger.ledger.pricing.published import FetchedTable

_FEW = ("gpt-5-mini", "gpt-4o", "claude-haiku-4-5")
GPT_7 = {"id": "gpt-7", "match": {"equals": "gpt-7"}, "prices": {"input_mtok": 10, "output_mtok": 100}}


@cache
def _bundled_text(whole):
    from genai_prices.data import providers

    if not whole:
        providers = [
            replace(one, extractors=None, models=[model for model in one.models if model.id in _FEW])
            for one in providers
            if one.id in ("anthropic", "openai")
        ]
    text = pydantic_core.to_json(providers, fallback=vars, exclude_none=True)
    return text.replace(b'"or_":', b'"or":').replace(b'"and_":', b'"and":')


def published(*new, without=(), whole=False, **changed):
    """The table with more, fewer or changed models of OpenAI's. A keyword is a model's id, with _ in place of -."""
    providers = json.loads(_bundled_text(whole))
    openai = next(one for one in providers if one["id"] == "openai")
    kept = (one for one in openai["models"] if one["id"] not in without)
    openai["models"] = [*new, *(one | changed.get(one["id"].replace("-", "_"), {}) for one in kept)]
    return providers


def bundle(monkeypatch, providers, version=None):
    """Makes this the table of the installed genai-prices. A few models are far quicker to compare than all."""
    table = FetchedTable(json.dumps(providers))
    for module in ("pricing.book", "store.settle.prices"):
        monkeypatch.setattr(f"spanledger.ledger.{module}.bundled_table", lambda: table)
    if version:
        monkeypatch.setattr("spanledger.ledger.store.db.price_state.PACKAGE_VERSION", version)


def set_today(monkeypatch, day):
    monkeypatch.setattr("spanledger.ledger.store.db.price_state.today", lambda: day)


class PriceServer:
    """Answers every request with `body`, which is bytes or a value for JSON. With None it never answers."""

    def __init__(self):
        self.body, self.status, self.requests, self._closing = b"", 200, 0, threading.Event()

    def __enter__(self):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.requests += 1
                if (body := server.body) is None:
                    server._closing.wait(60)
                    return
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(server.status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}/prices"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()
