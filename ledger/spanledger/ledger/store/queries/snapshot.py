"""All queries, on one state of the database."""

from sqlalchemy import URL, Connection

from spanledger.ledger.store.queries.findings import DimensionQueries, FindingQueries
from spanledger.ledger.store.queries.questions import UsageQueries
from spanledger.ledger.store.queries.reconciling import ReconcilingQueries
from spanledger.ledger.store.queries.runs import RunGapQueries, RunQueries
from spanledger.ledger.store.queries.sessions import RoundQueries, SessionQueries
from spanledger.ledger.store.queries.tasks import CallQueries, TaskQueries


class Snapshot:
    def __init__(self, connection: Connection, location: URL) -> None:
        self.location = location
        self.runs = RunQueries(connection)
        self.tasks = TaskQueries(connection)
        self.calls = CallQueries(connection)
        self.sessions = SessionQueries(connection)
        self.usage = UsageQueries(connection)
        self.run_gaps = RunGapQueries(connection)
        self.dimensions = DimensionQueries(connection)
        self.findings = FindingQueries(connection)
        self.reconciling = ReconcilingQueries(connection)
        self.rounds = RoundQueries(connection)
