"""Builds the web application from its routes, and turns the ledger's errors into responses."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, WebSocket
from fastapi.exceptions import RequestValidationError
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute

from spanledger.api import monitoring, rounds, routes, site
from spanledger.api.access import Access, Guard, RefusalBuilder, plain_refusal
from spanledger.api.parameters import refuse_unknown_parameters
from spanledger.api.sign_ins import SignIns
from spanledger.ledger import BadInput, Ledger, LedgerError, NotFound
from spanledger.ledger.store import Analytics, Store
from spanledger.ledger.text import storable


def create_app(
    store: Store,
    ledger: Ledger,
    access: Access,
    *,
    analytics: Analytics | None = None,
    ingest: Sequence[BaseRoute] = (),
    ingest_refusal: RefusalBuilder = plain_refusal,
) -> FastAPI:
    """`store` and `analytics` are only for monitoring and signing out. `ingest` has the collector's OTLP routes."""
    app = FastAPI(
        title="spanledger",
        version=version("spanledger"),
        summary="Usage and cost of LLM agents. A null is unknown, never zero.",
        redoc_url=None,
        docs_url=None,  # `site` serves it, with addresses that hold under a proxy's path prefix
        servers=[{"url": "."}],
        redirect_slashes=False,
        # A ledger that traced its own requests could be sent those spans, without end.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        dependencies=[Depends(refuse_unknown_parameters)],
        exception_handlers={LedgerError: _ledger_problem, RequestValidationError: _bad_parameter},
    )
    app.state.store, app.state.ledger, app.state.feed_watcher = store, ledger, rounds.FeedWatcher(ledger)
    app.state.spend_metrics, app.state.analytics = monitoring.SpendMetrics(store, ledger), analytics
    app.state.access = access
    app.state.reconciling = 0  # requests under way
    app.router.routes.extend(ingest)  # plain routes, with no dependencies: no query parameter can cost a span
    for module in (routes, rounds, monitoring, site):
        app.include_router(module.router)
    app.add_middleware(Guard, access=access, sign_ins=SignIns(store, ledger), ingest_refusal=ingest_refusal)
    return app


async def _ledger_problem(connection: HTTPConnection, error: LedgerError) -> Any:
    status = 404 if isinstance(error, NotFound) else 422 if isinstance(error, BadInput) else 503
    response = JSONResponse({"detail": storable(str(error))}, status, {"Retry-After": "1"} if status == 503 else None)
    return await connection.send_denial_response(response) if isinstance(connection, WebSocket) else response


async def _bad_parameter(_: Request, error: RequestValidationError) -> JSONResponse:
    problems = (f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors())
    return JSONResponse({"detail": " ".join(problems)}, 422)
