"""Live rounds over a WebSocket. Each client follows the stored feed at its own pace, so a slow one delays nobody."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from spanledger.api.parameters import TheLedger
from spanledger.ledger import Ledger
from spanledger.ledger.errors import LedgerError
from spanledger.ledger.text import label

logger = logging.getLogger("spanledger")

POLL_INTERVAL_S = 0.15
RETRY_S = 1.0
SIGN_OUT_CHECK_S = 2.0

router = APIRouter()


class FeedWatcher:
    """Polls the feed once for all clients, and wakes only those whose session has changed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiting: dict[str, set[asyncio.Event]] = defaultdict(set)
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def watching(self, session_id: str) -> Iterator[asyncio.Event]:
        """Yields an event that is set whenever the session may have changed."""
        self._waiting[session_id].add(changed := asyncio.Event())
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch())
        try:
            yield changed
        finally:
            self._waiting[session_id].remove(changed)
            if not self._waiting[session_id]:
                del self._waiting[session_id]

    async def _watch(self) -> None:
        cursor = None
        while self._waiting:
            try:
                cursor, sessions = await asyncio.to_thread(self._ledger.changed_sessions, cursor)
            except Exception as error:  # an outage only delays the next message
                if not isinstance(error, LedgerError):
                    logger.exception("Could not look for new rounds")
                await asyncio.sleep(RETRY_S)
                continue
            for session_id in self._waiting.keys() if sessions is None else sessions:
                for changed in self._waiting.get(session_id, ()):
                    changed.set()
            await asyncio.sleep(POLL_INTERVAL_S)


@router.websocket("/api/sessions/{session_id:text}/rounds")
async def rounds(websocket: WebSocket, ledger: TheLedger, session_id: str, token: str | None = None) -> None:
    """Sends a session's rounds, and waits for a session that has not begun. `Guard` has checked the `token`."""
    await websocket.accept()
    work = [
        asyncio.create_task(_follow(websocket, ledger, label(session_id) or "")),
        asyncio.create_task(_until_signed_out(websocket)),
        disconnected := asyncio.create_task(_until_disconnected(websocket)),
    ]
    try:
        done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in work:
            task.cancel()
    with suppress(WebSocketDisconnect):
        for task in done:
            task.result()
        if disconnected not in done:
            await websocket.close(1008, "Signed out.")


async def _follow(websocket: WebSocket, ledger: Ledger, session_id: str) -> None:
    """Returns if the reader has signed out. That is checked after each read, so nothing later is ever sent."""
    watcher: FeedWatcher = websocket.app.state.feed_watcher
    cursor = None
    with watcher.watching(session_id) as changed:
        while True:
            changed.clear()
            try:
                changes = await asyncio.to_thread(ledger.round_changes, session_id, cursor)
                if not await websocket.state.current_level():
                    return
            except LedgerError:
                await asyncio.sleep(RETRY_S)
                continue
            for message in changes.messages:
                await websocket.send_json(message)
            cursor = changes.cursor
            await changed.wait()


async def _until_signed_out(websocket: WebSocket) -> None:
    while True:
        await asyncio.sleep(SIGN_OUT_CHECK_S)
        with suppress(LedgerError):
            if not await websocket.state.current_level():
                return


async def _until_disconnected(websocket: WebSocket) -> None:
    while (await websocket.receive())["type"] != "websocket.disconnect":
        pass
