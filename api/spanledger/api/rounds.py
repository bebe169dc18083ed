"""Live rounds over a WebSocket. Each client follows the stored feed at its own pace, so a slow one delays nobody."""

import asyncio
import time
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from spanledger.api.parameters import TheStore
from spanledger.ledger.errors import LedgerError
from spanledger.ledger.reports.rounds import RoundChanges, latest_cursor, round_changes
from spanledger.ledger.store.store import Store
from spanledger.ledger.text import label

POLL_INTERVAL_S = 0.15

router = APIRouter()


class FeedHead:
    """The newest position in the feed, looked up once for all clients."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, asyncio.Lock()
        self._cursor, self._fresh_until = 0, 0.0

    async def cursor(self) -> int:
        async with self._lock:
            if time.monotonic() > self._fresh_until:
                self._cursor = await asyncio.to_thread(self._look_up)
                self._fresh_until = time.monotonic() + POLL_INTERVAL_S / 2
            return self._cursor

    def _look_up(self) -> int:
        with self._store.reading() as connection:
            return latest_cursor(connection)


@router.websocket("/api/sessions/{session_id:text}/rounds")
async def rounds(websocket: WebSocket, store: TheStore, session_id: str) -> None:
    """A session that has not begun yet is waited for."""
    await websocket.accept()
    work = [
        asyncio.create_task(_follow(websocket, store, label(session_id) or "")),
        asyncio.create_task(_left(websocket)),
    ]
    try:
        done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in work:
            task.cancel()
    with suppress(WebSocketDisconnect):
        for task in done:
            task.result()


async def _follow(websocket: WebSocket, store: Store, session_id: str) -> None:
    def changes_since(cursor: int | None) -> RoundChanges:
        with store.reading() as connection:
            return round_changes(connection, session_id, cursor)

    head: FeedHead = websocket.app.state.feed_head
    cursor = None
    while True:
        with suppress(LedgerError):  # an outage only delays the next message
            if cursor is None or await head.cursor() > cursor:
                changes = await asyncio.to_thread(changes_since, cursor)
                for message in changes.messages:
                    await websocket.send_json(message)
                cursor = changes.cursor
        await asyncio.sleep(POLL_INTERVAL_S)


async def _left(websocket: WebSocket) -> None:
    while (await websocket.receive())["type"] != "websocket.disconnect":
        pass
