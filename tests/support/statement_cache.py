"""Each test has an engine of its own, and compiling the same SQL for each would take a third of the tests' time."""

from collections import defaultdict

from sqlalchemy import Engine, event


class _AcrossEngines(dict):
    """SQLAlchemy's keys begin with the engine's own dialect object."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, compiled):
        super().__setitem__(key[1:], compiled)


def share_compiled_statements():
    caches = defaultdict(_AcrossEngines)

    @event.listens_for(Engine, "engine_connect")
    def use_it(connection):
        connection.execution_options(compiled_cache=caches[connection.dialect.name])
