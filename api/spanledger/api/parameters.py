"""The parameters that routes share, and the refusal of those that a route does not know."""

from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query
from fastapi.dependencies.models import Dependant
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import HTTPConnection

from spanledger.ledger import BadInput, Ledger
from spanledger.ledger.reports.parameters import MAX_LIMIT, MAX_OFFSET

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])


class _AnyText(PathConvertor):
    """Matches `{id:text}` in a path. Ids are users' text, so they may hold slashes and even line breaks."""

    regex = r"[\s\S]+"


register_url_convertor("text", _AnyText())


async def _ledger(connection: HTTPConnection) -> Any:
    return connection.app.state.ledger


TheLedger = Annotated[Ledger, Depends(_ledger)]
PageLimit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
PageOffset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]


async def refuse_unknown_parameters(connection: HTTPConnection) -> None:
    """Runs before every route of the app, because a misspelt filter would give a plausible wrong answer."""
    route = connection.scope["route"]
    if connection.query_params and not hasattr(route.endpoint, "takes_any_query"):
        known = list(_query_parameters(route.dependant))
        check_names(connection.query_params, known, "parameter", f"This route takes {', '.join(known) or 'none'}.")


def takes_any_query(endpoint: _Endpoint) -> _Endpoint:
    """Exempts a route from `refuse_unknown_parameters`. Use it only where no parameter could narrow the answer."""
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
