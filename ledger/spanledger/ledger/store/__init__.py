"""The only package with SQL, for SQLite and PostgreSQL. Other packages import these names and nothing below them."""

from spanledger.ledger.store.analytics import Analytics
from spanledger.ledger.store.clickhouse import CopyUnavailable
from spanledger.ledger.store.db.database import retry_while_busy
from spanledger.ledger.store.db.location import FilePath, Location, default_location, url_of
from spanledger.ledger.store.maintenance.rebuild import RebuildResult
from spanledger.ledger.store.maintenance.selection import PruneExtent, PruneSelection
from spanledger.ledger.store.maintenance.stored_prices import PriceEdit
from spanledger.ledger.store.queries.questions import (
    DIMENSIONS,
    KIND,
    MODEL_DIMENSIONS,
    MODEL_NAMES,
    PERIODS,
    Filter,
    GroupKey,
    Question,
    TimeRange,
)
from spanledger.ledger.store.queries.reconciling import BilledCall
from spanledger.ledger.store.queries.records import GroupSums, StatusSums
from spanledger.ledger.store.queries.runs import RunEvent, RunRecord
from spanledger.ledger.store.queries.savings import AlikeCalls, WasteRecord
from spanledger.ledger.store.queries.sessions import RoundRecord, TurnRecord, TurnSums
from spanledger.ledger.store.queries.tasks import (
    CallRecord,
    FailedTask,
    RowOptions,
    StepRecord,
    SubagentRecord,
    SubjectSums,
    TaskRecord,
    ThreadCall,
)
from spanledger.ledger.store.store import Snapshot, Store, default_prices
from spanledger.ledger.store.sweeping import SweepResult, is_sweep_due, removing, sweep
