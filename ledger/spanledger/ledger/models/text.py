"""The fields that hold users' text. They are empty in any answer that is made for a reader of figures only."""

from contextvars import ContextVar
from typing import Annotated, Any

from pydantic import AfterValidator

figures_only: ContextVar[bool] = ContextVar("figures_only", default=False)
"""The server sets it for a whole request, so that no route or format can forget it."""

_UNLESS_HIDDEN = AfterValidator(lambda value: None if figures_only.get() else value)

Text = Annotated[str | None, _UNLESS_HIDDEN]
Arguments = Annotated[Any, _UNLESS_HIDDEN]
