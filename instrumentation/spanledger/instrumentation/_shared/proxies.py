"""Objects that stand in for a library's own, and that the application cannot tell from them.

wrapt's proxies will not do. They cannot be copied or pickled, and they claim to be iterable whatever they wrap.
"""

import pkgutil
from collections.abc import Callable
from copy import deepcopy
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, SupportsIndex

Arguments = tuple[Any, ...]
Wrapper = Callable[[Any, Any, Arguments, dict[str, Any]], Any]
"""As in wrapt: it gets the original function, the instance that it is bound to, and the arguments."""


class Proxy:
    """A subclass lists its own attributes in `__slots__`, and defines the special methods that its object has."""

    __slots__ = ("__weakref__", "__wrapped__")

    def __init__(self, wrapped: Any) -> None:
        self.__wrapped__ = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


class PatchedFunction(Proxy):
    """It binds to an ordinary method, which can be compared, copied, pickled and weakly referenced as before."""

    __slots__ = ("_is_method", "_is_on", "_wrapper")
    __doc__ = property(lambda self: self.__wrapped__.__doc__)
    __module__ = property(lambda self: self.__wrapped__.__module__)

    def __init__(self, original: Any, wrapper: Wrapper, is_on: Callable[[], bool], *, is_method: bool) -> None:
        super().__init__(original)
        self._wrapper, self._is_on, self._is_method = wrapper, is_on, is_method

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if binds else self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        original = self.__wrapped__
        if not self._is_on() or (self._is_method and not args):
            return original(*args, **kwargs)
        if self._is_method:
            return self._wrapper(original.__get__(args[0], type(args[0])), args[0], args[1:], kwargs)
        return self._wrapper(original, getattr(original, "__self__", None), args, kwargs)

    def __copy__(self) -> "PatchedFunction":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = self.__wrapped__
        return deepcopy(original, memo) if isinstance(original, MethodType) else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle would refuse a function by its name, because that name now leads to us."""
        if isinstance(original := self.__wrapped__, FunctionType | BuiltinFunctionType):
            return pkgutil.resolve_name, (f"{original.__module__}:{original.__qualname__}",)
        return original.__reduce_ex__(protocol)
