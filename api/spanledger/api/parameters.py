"""What the routes share."""

from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query
from fastapi.dependencies.models import Dependant
from pydantic import BaseModel
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import HTTPConnection

from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.models import SortKey, TaskStatus
from spanledger.ledger.reports.parameters import MAX_LIMIT, MAX_OFFSET
from spanledger.ledger.store import Store


class _AnyText(PathConvertor):
    """Ids are users' text: they may hold slashes, and even line breaks."""

    regex = r"[\s\S]+"


register_url_convertor("text", _AnyText())


async def _ledger(connection: HTTPConnection) -> Any:
    return connection.app.state.ledger


async def _store(connection: HTTPConnection) -> Any:
    return connection.app.state.store


TheLedger = Annotated[Ledger, Depends(_ledger)]
TheStore = Annotated[Store, Depends(_store)]
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]


async def _row_query(
    limit: Limit = 100,
    offset: Offset = 0,
    subject_path_prefix: str | None = None,
    status: TaskStatus | None = None,
    sort: Annotated[SortKey | None, Query(description="Largest first. By default rows come as they began.")] = None,
    steps: bool = True,
    complete: Annotated[bool | None, Query(description="False keeps the rows that have a gap.")] = None,
) -> dict[str, Any]:
    filters = {"subject_path_prefix": subject_path_prefix, "status": status, "complete": complete}
    return {"limit": limit, "offset": offset, "sort": sort, "steps": steps, **filters}


RowQuery = Annotated[dict[str, Any], Depends(_row_query)]


class Problem(BaseModel):
    detail: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    404: {"model": Problem, "description": "Unknown id"},
    422: {"model": Problem, "description": "Bad parameter"},
    503: {"model": Problem, "description": "The database is unavailable"},
}


_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])


async def refuse_unknown_parameters(connection: HTTPConnection) -> None:
    """Runs before every route of the app, because a misspelt filter would give a plausible wrong answer."""
    route = connection.scope["route"]
    if connection.query_params and not hasattr(route.endpoint, "takes_any_query"):
        known = list(_query_parameters(route.dependant))
        check_names(connection.query_params, known, "parameter", f"This route takes {', '.join(known) or 'none'}.")


def takes_any_query(endpoint: _Endpoint) -> _Endpoint:
    """Exempts a route from `refuse_unknown_parameters`. It is only for one whose answer no parameter could narrow."""
    vars(endpoint)["takes_any_query"] = True
    return endpoint


def check_names(given: Iterable[str], known: Collection[str], noun: str, advice: str) -> None:
    """Raises BadInput for the first unknown name. One that begins with `_` passes, as cache busters do."""
    for name in given:
        if name not in known and not name.startswith("_"):
            nearest = "".join(f" Did you mean {one}?" for one in get_close_matches(name[:100], known, n=1))
            raise BadInput(f"There is no {noun} {name[:100]!r}.{nearest} {advice}")


def _query_parameters(dependant: Dependant) -> Iterator[str]:
    yield from (parameter.alias for parameter in dependant.query_params)
    for dependency in dependant.dependencies:
        yield from _query_parameters(dependency)
