"""The public surface as lines of text. A change that could break a program removes or alters a line.

`python -m tests.releases.surface CHECKOUT` prints the lines whose names the user docs of that checkout show.
A class that the docs do not name is in no line: its members stand under the call or the route that gives it.
"""

import dataclasses
import inspect
import re
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import typer.main
from pydantic import BaseModel

import spanledger.instrumentation
import spanledger.ledger
from spanledger.cli.main import app
from spanledger.ledger import attributes
from tests.support.server import Server

_PROTOCOLS = ("__enter__", "__aenter__", "__call__", "__getitem__")
_CONSTRUCTED_BY_USERS = ("Ledger", "UsageSpanProcessor")
_FOR_CONTRIBUTORS = ("contributing.md", "design.md")


def surface():
    """Each line, with the names that a program must know to depend on it."""
    with tempfile.TemporaryDirectory() as folder, Server(database := Path(folder, "ledger.db")) as server:
        served = [*_routes(server.get("/openapi.json")), *_metrics(server.http.get("/metrics").text), *_views(database)]
    return dict([*_python(), *_commands(), *_attributes(), *served])


def documented(lines, checkout):
    """The lines whose names all stand as code in the user docs. Sample output does not count."""
    pages = [checkout / "README.md", *checkout.glob("docs/**/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name not in _FOR_CONTRIBUTORS)
    pieces = re.findall(r"```(\w*)(.*?)```|`([^`]+)`", text, re.DOTALL)
    code = "\n".join(block + inline for language, block, inline in pieces if inline or language not in ("", "text"))
    shown = {word for pattern in (r"\w+", r"[\w-]+", r"\w[\w.]*\w") for word in re.findall(pattern, code)}
    return sorted(line for line, names in lines.items() if shown.issuperset(names))


def _python():
    for module in (spanledger.instrumentation, spanledger.ledger):
        for name in module.__all__:
            path, value = f"python {module.__name__}.{name}", getattr(module, name)
            yield path, [name]
            if inspect.isfunction(value) or name in _CONSTRUCTED_BY_USERS:
                yield from _signature(path, [name], value)
            if inspect.isfunction(value):
                yield from _result(f"{path}()", [name], value)
            elif issubclass(value, Exception):
                yield from ((f"{path} is a {base.__name__}", [name]) for base in value.__mro__[1:])
            else:
                yield from _members(path, [name], value)


def _members(path, names, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields += re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(kind))
    yield from ((f"{path}.{name}", [*names, name]) for name in fields)
    for name, member in inspect.getmembers(kind):
        if name in _PROTOCOLS and inspect.isfunction(member):
            yield f"{path}.{name}", names
        elif not name.startswith("_"):
            yield f"{path}.{name}", [*names, name]
            if inspect.isfunction(member):
                yield from _signature(f"{path}.{name}", [*names, name], member)
            elif isinstance(member, property):
                yield from _result(f"{path}.{name}", [*names, name], member.fget)


def _result(path, names, function):
    """The members of what it returns. `Ledger` returns what the routes do, so those fields are listed under them."""
    returned = get_type_hints(function).get("return")
    for kind in (get_origin(returned) or returned, *get_args(returned)):  # a block, and what its `with` gives
        is_ours = inspect.isclass(kind) and kind.__module__.startswith("spanledger.")
        if is_ours and issubclass(kind, BaseModel):
            yield from ((f"{path}.{name}", [*names, name]) for name in kind.model_fields)
        elif is_ours and kind.__name__ not in _CONSTRUCTED_BY_USERS:
            yield from _members(path, names, kind)


def _signature(path, names, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    yield f"{path} requires {sum(one.default is one.empty for one in parameters)} argument(s)", names
    for position, one in enumerate(parameters):
        yield f"{path}({one.name})", [*names, one.name]
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{path}({one.name}) at {position}", [*names, one.name]
        if one.default is not one.empty:
            yield f"{path}({one.name}) = {one.default!r}", [*names, one.name]


def _with_subcommands(names, command):
    yield names, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _with_subcommands([*names, name], subcommand)


def _commands():
    for names, command in _with_subcommands(["spanledger"], typer.main.get_command(app)):
        path = f"command {' '.join(names)}"
        yield f"{path} requires {sum(one.required for one in command.params)} argument(s)", names
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield from ((f"{path} takes argument {position}", names) for position in range(len(arguments)))
        for option in (one for one in command.params if one not in arguments):
            defaults = option.default or () if option.multiple else () if option.default is None else [option.default]
            for flag in option.opts:
                yield f"{path} {flag}{'' if option.is_flag else ' VALUE'}", [*names, flag]
                if option.envvar:
                    yield f"{path} {flag} from ${option.envvar}", [*names, option.envvar]
                yield from ((f"{path} {flag} = {value!r}", [*names, flag]) for value in defaults)


def _routes(openapi):
    for address, methods in openapi["paths"].items():
        address = re.sub(r"\{\w+\}", "{}", address)
        names = re.findall(r"[\w-]+", address)
        for method, operation in methods.items():
            path = f"route {method.upper()} {address}"
            query = [one for one in operation.get("parameters", []) if one["in"] == "query"]
            yield f"{path} requires ({', '.join(sorted(one['name'] for one in query if one['required']))})", names
            yield from ((f"{path} ?{one['name']}", [*names, one["name"]]) for one in query)
            if body := operation["responses"]["200"].get("content", {}).get("application/json"):
                for field, kind in _fields("", body["schema"], openapi["components"]["schemas"]):
                    yield f"{path} gives {field}: {kind}", [*names, *re.findall(r"\w+", field)]


def _fields(path, schema, schemas):
    """One for each thing that a field may be, so that an enumeration can gain members."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        for option in options:
            yield from _fields(path, option, schemas)
    elif "$ref" in schema:
        yield from _fields(path, schemas[schema["$ref"].rpartition("/")[2]], schemas)
    elif "items" in schema:
        yield from _fields(f"{path}[]", schema["items"], schemas)
    elif "properties" in schema:
        for name, field in schema["properties"].items():
            yield from _fields(f"{path}.{name}", field, schemas)
    elif "const" in schema or "enum" in schema:
        yield from ((path, repr(value)) for value in schema.get("enum") or [schema["const"]])
    else:
        yield path, schema.get("type", "anything")


def _metrics(text):
    for name, kind in re.findall(r"(?m)^# TYPE (\S+) (\S+)", text):
        yield f"metric {name} {kind}", [name]


def _views(database):
    with closing(sqlite3.connect(database)) as connection:
        for (view,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'view'").fetchall():
            for position, column, *_ in connection.execute(f"PRAGMA table_info({view})"):
                yield f"view {view}.{column} at {position}", [view, column]


def _attributes():
    return ((f"attribute {value}", [value.rstrip(".")]) for name, value in vars(attributes).items() if name.isupper())


if __name__ == "__main__":
    print(*documented(surface(), Path(sys.argv[1])), sep="\n")
