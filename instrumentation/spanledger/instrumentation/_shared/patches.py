"""The one registry of our changes to other libraries, which `Tracing.shutdown()` undoes.

    def _send(wrapped, client, args, kwargs):
        return wrapped(*args, **kwargs)

    patches.wrap("httpx:Client.send", _send, without_it="requests through httpx are not counted")

Nothing here raises. A patch that cannot be applied is skipped, with one warning for each `without_it`.
"""

import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, SupportsIndex
from weakref import WeakKeyDictionary, ref

import wrapt

from spanledger.instrumentation._shared.faults import contain_faults, warn_once

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""A wrapper, as in wrapt, gets the original function, the instance that it is bound to, and the arguments."""

_Target = str | tuple[Any, str]
"""What to patch: `module:Class.name`, `module:name`, or an object and the name of its attribute."""

_Undo = Callable[[Any], None]
"""Reverses a patch. It is given the patched object, so that the registry need not keep that alive."""


@dataclass
class _AppliedPatch:
    undo: _Undo
    permanent: bool = False


_applied: WeakKeyDictionary[Any, dict[object, _AppliedPatch]] = WeakKeyDictionary()
"""The patches of each patched object, oldest first."""

_on_import: dict[str, Callable[[ModuleType], None] | None] = {}
"""The patch to apply when each module is imported. An import hook cannot be removed, so it looks here."""

_library_wrappings: dict["_Wrapping", tuple[Any, Mapping[str, Any]]] = {}
"""The wrappings that a mock could displace, each with the class or module that it patches and that owner's `vars`."""

_reapplying = threading.Lock()


class Proxy:
    """Stands in for a library's object, so that the application cannot tell the two apart.

    A subclass lists its own attributes in `__slots__`, and defines the special methods that its object has. wrapt's
    proxies will not do: they cannot be copied or pickled, and they claim to be iterable whatever they wrap.
    """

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


def wrap(
    target: _Target, wrapper: Wrapper, *, without_it: str, permanent: bool = False, innermost: bool = False
) -> None:
    """Route a function's calls through `wrapper`. A repeat does nothing, and nor does an absent library.

    `without_it` says what the user loses, and completes "so ...". A `permanent` patch outlives `undo_all`.
    An `innermost` one goes beneath the wrappers of other instrumentors, which take off whichever is on top as theirs.
    """
    with skip_on_error(target, without_it=without_it):
        if not _is_installed(target):
            return
        owner, name = _resolve(target)
        applied, key = _applied.setdefault(owner, {}), (name, without_it)
        if key not in applied:
            wrapping = _Wrapping(name, wrapper, innermost)
            wrapping.apply(owner)
            applied[key] = _AppliedPatch(wrapping.undo)
            if isinstance(owner, type | ModuleType):
                _library_wrappings[wrapping] = owner, vars(owner)
        applied[key].permanent |= permanent


def wrapper_within(block: Callable[..., AbstractContextManager[object]], *, is_async: bool = False) -> Wrapper:
    """A wrapper that makes each call within `block(instance, args, kwargs)`."""

    def call(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with block(instance, args, kwargs):
            return wrapped(*args, **kwargs)

    async def call_async(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with block(instance, args, kwargs):
            return await wrapped(*args, **kwargs)

    return call_async if is_async else call


def replace(target: _Target, replacement_for: Callable[[Any], Any], *, without_it: str) -> None:
    """Put another object in place of one. `replacement_for` returns its argument to leave that as it is."""
    with skip_on_error(target, without_it=without_it):
        if not _is_installed(target):
            return
        owner, name = _resolve(target)
        original = getattr(owner, name)
        if (replacement := replacement_for(original)) is original:
            return
        was_inherited, before, proxy = name not in vars(owner), vars(owner).get(name), Proxy(replacement)
        setattr(owner, name, proxy)

        def undo(owner: Any) -> None:
            proxy.__wrapped__ = original
            if vars(owner).get(name) is not proxy:
                return
            if was_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        on_undo(owner, undo)


def on_import(module: str, patch: Callable[[ModuleType], None]) -> None:
    """Patch a module now if it is loaded, or else when the application imports it, unless `undo_all` comes first."""
    is_hooked = module in _on_import and module not in sys.modules
    _on_import[module] = patch
    if not is_hooked:
        wrapt.register_post_import_hook(partial(_patch_imported, module), module)


def _patch_imported(name: str, module: ModuleType) -> None:
    if patch := _on_import[name]:
        with skip_on_error(name, without_it=f"requests through {name.partition('.')[0]} may not be metered"):
            patch(module)


@contextmanager
def skip_on_error(target: _Target, *, without_it: str) -> Iterator[None]:
    """Guard a change that needs imports, or several patches. An error skips the rest of it, with a warning."""
    try:
        yield
    except Exception as error:
        name = target if isinstance(target, str) else f"{type(target[0]).__name__}.{target[1]}"
        message = "spanledger could not patch %s (%s: %s), so %s."
        warn_once(message, name, type(error).__name__, error, without_it, topic=without_it)


def require(owner: Any, *names: str) -> None:
    """Raise now, inside `skip_on_error`, if a private name that a patch will rely on later is missing."""
    for name in names:
        getattr(owner, name)


def on_undo(owner: Any, undo: _Undo) -> None:
    """Register how to undo a change that was made without `wrap` or `replace`."""
    _applied.setdefault(owner, {})[undo] = _AppliedPatch(undo)


def undo_all() -> None:
    """Remove every patch that is not permanent. One that others have patched over, or kept, passes calls through."""
    _on_import.update(dict.fromkeys(_on_import))
    for reference in _applied.keyrefs():  # a copy, since other threads may be making tracers
        if (owner := reference()) is None:
            continue
        for key, patch in reversed(_applied[owner].copy().items()):
            if not patch.permanent:
                del _applied[owner][key]
                with contain_faults("undoing a patch"):
                    patch.undo(owner)


def reapply_lost() -> None:
    """Put back the wrappers that are gone. A mock that was there before us restores the bare function as it ends."""
    if _lost_wrappings() and _reapplying.acquire(blocking=False):
        try:
            for wrapping, owner in _lost_wrappings():
                with contain_faults("putting a patch back"):
                    wrapping.apply(owner)
        finally:
            _reapplying.release()


def _lost_wrappings() -> list[tuple["_Wrapping", Any]]:
    """The wrappings that are no longer in place, with their owners.

    Every model request and every block comes here, so the usual case is ruled out without a function call.
    """
    return [
        (wrapping, owner)
        for wrapping, (owner, attributes) in _library_wrappings.copy().items()
        if type(attributes.get(wrapping.name)) is not _PatchedFunction and wrapping.is_lost(owner)
    ]


class _PatchedFunction(Proxy):
    """A wrapped function. It binds as an ordinary method, which can be compared, copied and pickled as before."""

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

    def __copy__(self) -> "_PatchedFunction":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = self.__wrapped__
        return deepcopy(original, memo) if isinstance(original, MethodType) else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle would refuse a function by its name, because that name now leads to us."""
        if isinstance(original := self.__wrapped__, FunctionType | BuiltinFunctionType):
            return pkgutil.resolve_name, (f"{original.__module__}:{original.__qualname__}",)
        return original.__reduce_ex__(protocol)


@dataclass(eq=False)
class _Wrapping:
    """One application of `wrap`.

    It refers to its functions only weakly, so a function that is alive is either in place or held by a later patch.
    """

    name: str
    wrapper: Wrapper
    is_innermost: bool
    is_on: bool = True
    was_inherited: bool = False
    decorator: Any = None
    """The classmethod or staticmethod that was there."""
    functions: list[ref[_PatchedFunction]] = field(default_factory=list)

    def apply(self, owner: Any) -> None:
        holder, name = self._holder_in(owner)
        is_in_class = isinstance(owner, type)
        found = inspect.getattr_static(owner, name) if is_in_class and holder is owner else getattr(holder, name)
        if not callable(getattr(holder, name)):
            raise TypeError(f"{self.name} is not a function")
        if _is_mock(original := _function_of(found)):  # `reapply_lost` finds the real function once the mock has ended
            return
        is_method = is_in_class and type(found) is not staticmethod and hasattr(type(original), "__get__")
        ours = _PatchedFunction(original, self.wrapper, lambda: self.is_on, is_method=is_method)
        self.was_inherited = self.name not in vars(owner)
        self.functions = [ref(ours), *(one for one in self.functions if one() is not None)]
        self.decorator = None if found is original else found
        setattr(holder, name, type(found)(ours) if self.decorator else ours)

    def undo(self, owner: Any) -> None:
        self.is_on = False
        _library_wrappings.pop(self, None)
        holder, name = self._holder_in(owner)
        found = vars(owner).get(name) if holder is owner else getattr(holder, name)
        ours = _function_of(found)
        if ours is None or all(one() is not ours for one in self.functions):
            return
        if self.was_inherited and holder is owner:
            delattr(owner, name)
        else:
            setattr(holder, name, self.decorator or ours.__wrapped__)

    def is_lost(self, owner: Any) -> bool:
        found = vars(owner).get(self.name)
        if type(found) is FunctionType and _package_of(found.__globals__.get("__name__")) == _package_of(owner):
            return True  # the library's own function is back, although a traceback, say, may keep ours alive
        return all(one() is None for one in self.functions)

    def _holder_in(self, owner: Any) -> tuple[Any, str]:
        """The object and attribute name to assign to. For an innermost patch, that is beneath any wrapt wrappers."""
        holder, name, found = owner, self.name, vars(owner).get(self.name)
        while self.is_innermost and issubclass(type(found), wrapt.FunctionWrapper):
            holder, name, found = found, "__wrapped__", found.__wrapped__
        return holder, name


def _is_installed(target: _Target) -> bool:
    return not isinstance(target, str) or find_spec(target.partition(":")[0].partition(".")[0]) is not None


def _resolve(target: _Target) -> tuple[Any, str]:
    if not isinstance(target, str):
        return target
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _function_of(attribute: Any) -> Any:
    return attribute.__func__ if type(attribute) in (classmethod, staticmethod) else attribute


def _is_mock(function: Any) -> bool:
    """With `autospec`, a mock is a function that has the mock as an attribute. vcr's is a bare descriptor."""
    kinds = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    return not callable(function) or isinstance(getattr(function, "__dict__", {}).get("mock", function), kinds)


def _package_of(place: Any) -> str:
    name = place.__module__ if isinstance(place, type) else getattr(place, "__name__", place)
    return str(name).partition(".")[0]
