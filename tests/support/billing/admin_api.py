"""The providers' usage APIs on loopback. Where an SDK has types, they check each query and each answer."""

import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_type_hints
from urllib.parse import parse_qs, urlsplit

from anthropic.types.beta.organization import analytics
from openai.types.admin import organization
from openrouter.components import ActivityResponse
from pydantic import TypeAdapter

from tests.support.billing import anthropic_exports as anthropic
from tests.support.billing import openai_exports as openai
from tests.support.billing import openrouter_exports as openrouter
from tests.support.billing.bill import Requests, days_from

KEY = "admin-7f3a9c"
ITEMS_A_PAGE = 2


class AdminApi(ThreadingHTTPServer):
    def __init__(self, bill):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bill, self.url = bill, f"http://127.0.0.1:{self.server_port}"
        self.has_analytics = True
        self.first_answers = []
        """A status, headers and a body for each of the next requests."""
        self.paths = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def answer(self, path, query, headers):
        self.paths.append(path)
        if self.first_answers:
            return self.first_answers.pop(0)
        is_anthropic = path.startswith("/v1/organizations/")
        key = headers.get("x-api-key") if is_anthropic else headers.get("Authorization", "").removeprefix("Bearer ")
        if key != KEY:
            return 401, {}, {"error": {"message": f"Incorrect API key provided: {key}"}}
        if "/analytics/" in path and not self.has_analytics:
            return 404, {}, {"error": {"message": "Not found"}}
        if is_anthropic:
            assert headers["anthropic-version"]
            assert "/analytics/" not in path or headers["anthropic-beta"].startswith("analytics-usage-cost-")
            return 200, {}, self._anthropic(path, query)
        if path == "/activity":
            return 200, {}, _checked(ActivityResponse, openrouter.activity(self.bill))
        return 200, {}, self._openai(path, query)

    def _openai(self, path, query):
        report = path.rpartition("/")[2]
        _check_query(getattr(organization, f"Usage{report.title()}Params"), query)
        days = _days(*(datetime.fromtimestamp(int(query[name]), UTC) for name in ("start_time", "end_time")))
        page = openai.page(*_page_of(openai.buckets(self.bill, report, days, query["group_by"]), query))
        return _checked(getattr(organization, f"Usage{report.title()}Response"), page)

    def _anthropic(self, path, query):
        report = "cost" if "cost" in path else "usage"
        days = _days(*(datetime.fromisoformat(query[name]) for name in ("starting_at", "ending_at")))
        if "/analytics/" not in path:
            assert report == "usage" or set(query["group_by"]) <= {"description", "workspace_id"}
            return anthropic.page(*_page_of(anthropic.admin_buckets(self.bill, report, days, query["group_by"]), query))
        dimensions = set(query["group_by"]) - {"cost_type", "token_type"}  # which the SDK says do not count
        assert (query.pop("beta"), len(days) <= 31, len(dimensions) <= 5) == ("true", True, True)
        dimension = getattr(analytics, f"BetaAnalytics{report.title()}GroupBy")
        _check_query(getattr(analytics, f"{report.title()}ListParams"), query, dimension)
        bill = Requests(one for one in self.bill if one.product in query.get("products", [one.product]))
        rows = anthropic.analytics_rows(bill, report, days, query["group_by"])
        rows = [_checked(getattr(analytics, f"BetaAnalytics{report.title()}Item"), row) for row in rows]
        return anthropic.page(*_page_of(rows, query), data_refreshed_at=datetime.now(UTC).isoformat())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        pairs = parse_qs(url.query).items()
        query = {name.removesuffix("[]"): values if name.endswith("[]") else values[0] for name, values in pairs}
        status, headers, body = self.server.answer(url.path, query, self.headers)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


def _check_query(params, query, dimension=None):
    types = get_type_hints(params)
    assert query.keys() <= types.keys()
    TypeAdapter(list[dimension] if dimension else types["group_by"]).validate_python(query["group_by"])
    if "products" in query:
        TypeAdapter(types["products"]).validate_python(query["products"])


def _checked(model, body):
    """Validate a body with the SDK's type, and add the fields that it leaves out as nulls."""
    return model.model_validate(body).model_dump(mode="json")


def _days(start, end):
    return days_from(start.date(), (end - start).days)


def _page_of(items, query):
    first = int(query.get("page", 0))
    return items[first : first + ITEMS_A_PAGE], str(first + ITEMS_A_PAGE) if items[first + ITEMS_A_PAGE :] else None
