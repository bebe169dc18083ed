"""The public surface as lines of text. A change that could break a program removes or alters a line."""

import dataclasses
import inspect
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import typer.main
from pydantic import BaseModel

import spanledger.instrumentation
import spanledger.ledger
from spanledger.cli.main import app
from spanledger.ledger import attributes, models
from tests.support.server import Server

_PROTOCOLS = ("__enter__", "__aenter__", "__call__", "__getitem__")


def surface():
    with tempfile.TemporaryDirectory() as folder, Server(database := Path(folder, "ledger.db")) as server:
        served = [*_routes(server.get("/openapi.json")), *_metrics(server.http.get("/metrics").text), *_views(database)]
    return sorted({*_python(), *_models(), *_commands(), *_attributes(), *served})


def _python():
    for module in (spanledger.instrumentation, spanledger.ledger):
        for name in module.__all__:
            path, value = f"python {module.__name__}.{name}", getattr(module, name)
            yield path
            yield from _class(path, value) if inspect.isclass(value) else _signature(path, value)


def _class(path, value):
    if issubclass(value, Exception):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:])
        return
    if value.__name__ in ("Ledger", "UsageSpanProcessor"):  # users never construct the others
        yield from _signature(path, value)
    if dataclasses.is_dataclass(value):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
    yield from (f"{path}.{name}" for name in re.findall(r"self\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(value)))
    for name, member in inspect.getmembers(value):
        if not name.startswith("_") or (name in _PROTOCOLS and inspect.isfunction(member)):
            yield f"{path}.{name}"
            if inspect.isfunction(member):
                yield from _signature(f"{path}.{name}", member)


def _signature(path, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{path} requires ({', '.join(one.name for one in parameters if one.default is one.empty)})"
    for position, one in enumerate(parameters):
        yield f"{path}({one.name})"
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{path}({one.name}) at {position}"
        if one.default is not one.empty:
            yield f"{path}({one.name}) = {one.default!r}"


def _models():
    for name, value in vars(models).items():
        if inspect.isclass(value) and issubclass(value, BaseModel) and value is not BaseModel:
            yield from (f"model {name}.{field}" for field in value.model_fields)


def _with_subcommands(path, command):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _with_subcommands(f"{path} {name}", subcommand)


def _commands():
    for path, command in _with_subcommands("command spanledger", typer.main.get_command(app)):
        yield f"{path} requires {sum(one.required for one in command.params)} argument(s)"
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield from (f"{path} takes argument {position}" for position in range(len(arguments)))
        for option in (one for one in command.params if one not in arguments):
            for flag in option.opts:
                yield f"{path} {flag}{'' if option.is_flag else ' VALUE'}"
                if option.envvar:
                    yield f"{path} {flag} from ${option.envvar}"
                if option.default is not None and not option.multiple:
                    yield f"{path} {flag} = {option.default!r}"
                elif option.default:
                    yield from (f"{path} {flag} = {value!r}" for value in option.default)


def _routes(openapi):
    schemas = openapi["components"]["schemas"]
    for address, methods in openapi["paths"].items():
        for method, operation in methods.items():
            path, parameters = f"route {method.upper()} {address}", operation.get("parameters", [])
            yield f"{path} requires ({', '.join(sorted(one['name'] for one in parameters if one['required']))})"
            yield from (f"{path} ?{one['name']}" for one in parameters)
            if body := operation["responses"]["200"].get("content", {}).get("application/json"):
                yield from (f"{path} gives {kind}" for kind in _kinds(body["schema"]))
    for name, schema in schemas.items():
        for field, of_field in schema.get("properties", {}).items():
            yield from (f"field {name}.{field}: {kind}" for kind in _kinds(of_field))


def _kinds(schema):
    """One for each thing that a value may be, so that an enumeration can gain members."""
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return [kind for option in options for kind in _kinds(option)]
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if "items" in schema:
        return [f"list of {kind}" for kind in _kinds(schema["items"])]
    if "const" in schema or "enum" in schema:
        return map(repr, schema.get("enum") or [schema["const"]])
    return [schema.get("type", "anything")]


def _metrics(text):
    return (f"metric {line.removeprefix('# TYPE ')}" for line in text.splitlines() if line.startswith("# TYPE "))


def _views(database):
    with closing(sqlite3.connect(database)) as connection:
        for (view,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'view'").fetchall():
            for position, column, *_ in connection.execute(f"PRAGMA table_info({view})"):
                yield f"view {view}.{column} at {position}"


def _attributes():
    return (f"attribute {value}" for name, value in vars(attributes).items() if name.isupper())


if __name__ == "__main__":
    print(*surface(), sep="\n")
