"""The only package with SQL, for SQLite and PostgreSQL. Other packages import these names and nothing below them."""

from spanledger.ledger.store.analytics import Analytics
from spanledger.ledger.store.clickhouse import CopyUnavailable
from spanledger.ledger.store.db.database import outlasting
from spanledger.ledger.store.db.location import FilePath, Location, default_location, url_of
from spanledger.ledger.store.maintenance.rebuild import Rebuilt
from spanledger.ledger.store.maintenance.selection import PruneExtent, PruneSelection
from spanledger.ledger.store.maintenance.stored_prices import Edit
from spanledger.ledger.store.queries.questions import (
    DIMENSIONS,
    KIND,
    OF_MODEL,
    PERIODS,
    TAG,
    Filter,
    GroupKey,
    Question,
    TimeRange,
)
from spanledger.ledger.store.queries.reconciling import BilledCall
from spanledger.ledger.store.queries.records import GroupSums, StatusSums
from spanledger.ledger.store.queries.runs import RunEvent, RunRecord
from spanledger.ledger.store.queries.sessions import RoundRecord, TurnPlace, TurnSums
from spanledger.ledger.store.queries.tasks import (
    CallRecord,
    FailedTask,
    RowChoice,
    StepRecord,
    SubagentRecord,
    TaskRecord,
    ThreadCall,
)
from spanledger.ledger.store.store import Snapshot, Store, default_prices
from spanledger.ledger.store.sweeping import Swept, is_sweep_due, note_sweep_due, sweep
