"""Keeps the database up with a host's calls, and does its housekeeping. No call ever waits for it."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, Protocol

from sqlalchemy import Connection

from kame_agent.call.command import Command
from kame_agent.store import calls, folder, live_rows, shared, sql
from kame_agent.store.database import Database, DiskFull
from kame_agent.store.erasure import Eraser
from kame_agent.store.health import Health
from kame_agent.store.live import Change, LiveCall
from kame_agent.store.record import LOST, CallQuery, CallRecord
from kame_agent.store.sqlite_file import is_full
from kame_agent.store.webhooks import Delivery, Webhooks
from kame_agent.system.tasks import on_thread
from kame_agent.system.telemetry import observe
from kame_engine.errors import CallError

log = logging.getLogger(__name__)

WRITE_SECONDS = 0.5
CHORE_SECONDS = 2
RETENTION_SECONDS = 600
LOST_SECONDS = 10
"""A host that has written nothing for this long is taken for dead. If it is not, its next write puts that right."""
LAST_WRITE_SECONDS = 5
MAX_WAITING = 5_000


class Host(Protocol):
    """Whose calls these are."""

    webhooks: Webhooks | None
    live: dict[str, LiveCall]

    @property
    def unreported(self) -> Collection[str]:
        """The ended calls whose summaries it is writing."""
        ...

    @property
    def can_report(self) -> bool: ...

    def adopt(self, record: CallRecord) -> None: ...

    def forget(self, ids: Collection[str]) -> None: ...

    def obey(self, command: Command) -> None: ...


class Archive:
    def __init__(self, database: Database, recordings: Path | None, host: Host) -> None:
        self.database = database
        self.health = Health()
        self.unsaved: dict[str, CallRecord] = {}
        """Calls that have ended, by id."""
        self._folder = recordings
        self._host = host
        self._name = uuid.uuid4().hex
        self._webhooks: dict[str, Delivery | None] = {}
        self._changed = asyncio.Event()
        self._writing = asyncio.Lock()
        self._is_folder_taken_in = False
        self._failures_seen = -1
        self.eraser = Eraser(database, recordings, self._writing, self._forget)

    def save(self, record: CallRecord) -> None:
        """Have a call that has ended written soon. Live ones are written unasked."""
        self._queue(self.unsaved, record.id, record)

    def keep_webhook(self, id: str, delivery: Delivery | None) -> None:
        self._queue(self._webhooks, id, delivery)

    async def leave(self, command: Command) -> None:
        """Pass a command to the host of a call that is in no room. It looks for any each time that it writes."""
        await self.database.write(shared.leave_command, command)

    async def run(self, retain_days: float | None) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_writing())
            tasks.create_task(self.health.persist(self.take_in_folder))
            for job in (self._do_chores, self._check_disks, self.eraser.follow_others, self.eraser.scrub):
                tasks.create_task(self.health.repeat(job, CHORE_SECONDS))
            if retain_days:
                tasks.create_task(self.health.repeat(partial(self._expire, retain_days), RETENTION_SECONDS))

    async def flush(self) -> None:
        """Write all that waits, or raise `CallError`."""
        while await self._write_some() >= calls.BATCH:
            pass

    async def erase_all(self, query: CallQuery, search_folder: bool = True) -> int:
        """Erase the ended calls that match, whether they are in rows, waiting to be written, or only in files."""
        rowless = [record async for batch in self._calls_without_rows() for record in batch] if search_folder else []
        unsaved, matches = list(self.unsaved.values()), query.matcher()
        found = await on_thread(lambda: {each.id: each.recording for each in rowless + unsaved if matches(each)})
        for id in found.keys() & self._host.live.keys():
            del found[id]
        ids = list(found)
        for start in range(0, len(ids), calls.BATCH):
            await self.eraser.erase({id: found[id] for id in ids[start : start + calls.BATCH]})
        return len(found) + await self.eraser.erase_stored(query)

    async def take_in_folder(self) -> None:
        """Give a row to each recording that has none."""
        async for records in self._calls_without_rows():
            await self.database.write(calls.add, records, patient=True)
        self._is_folder_taken_in = True

    async def aclose(self) -> None:
        with suppress(CallError, TimeoutError):
            async with asyncio.timeout(LAST_WRITE_SECONDS):
                await self.flush()
                await self.database.write(self._release, list(self._host.unreported))
        if self.unsaved:
            log.error("%d calls never reached the database.", len(self.unsaved))
        await self.database.aclose()

    def _queue(self, waiting: dict[str, Any], key: str, value: object) -> None:
        waiting[key] = value
        if len(waiting) > MAX_WAITING:
            del waiting[next(iter(waiting))]
            observe("lost_writes")
        self._changed.set()

    def _forget(self, ids: set[str]) -> None:
        self._host.forget(ids)
        for id in ids:
            self.unsaved.pop(id, None)

    async def _keep_writing(self) -> NoReturn:
        while True:
            self._changed.clear()
            await self.health.persist(self.flush)
            with suppress(TimeoutError):
                async with asyncio.timeout(WRITE_SECONDS):
                    await self._changed.wait()

    async def _write_some(self) -> int:
        """Write the live calls' changes and a batch of what waits, and return that batch's size."""
        async with self._writing:
            ended, webhooks = (dict(islice(each.items(), calls.BATCH)) for each in (self.unsaved, self._webhooks))
            if not ((live := dict(self._host.live)) or ended or webhooks):
                return 0
            changes, unreported = [each.next_change() for each in live.values()], set(self._host.unreported)
            stale = set(live)
            try:
                stale, commands = await self.database.write(
                    self._write, changes, ended.values(), unreported, webhooks, patient=True
                )
            finally:
                for id in stale:
                    live[id].is_stored = False
        waiting: dict[str, Any]
        for waiting, written in ((self.unsaved, ended), (self._webhooks, webhooks)):
            for key in [key for key, value in written.items() if waiting.get(key, self) is value]:
                del waiting[key]
        for command in commands:
            self._host.obey(command)
        return max(len(ended), len(webhooks))

    def _write(
        self,
        connection: Connection,
        live: list[Change],
        ended: Collection[CallRecord],
        unreported: set[str],
        webhooks: dict[str, Delivery | None],
    ) -> tuple[set[str], list[Command]]:
        for record in ended:
            calls.save(connection, record, self._name, record.id in unreported)
        for id, delivery in webhooks.items():
            shared.keep_webhook(connection, self._name, id, delivery)
        stale = live_rows.write(connection, self._name, live)
        return stale, shared.take_commands(connection, [each.id for each in live])

    async def _do_chores(self) -> None:
        """Hold what this host is working on, and take over what no host holds. What it drops comes free again."""
        host, began = self._host, time.monotonic()
        webhooks = list(host.webhooks.waiting) if host.webhooks else []
        await self.database.write(self._hold, webhooks, [*host.unreported, *self.unsaved], patient=True)
        # After an outage, or a wait for a lock, the other hosts get time to write again before they count as dead.
        is_sure = self._failures_seen == self.health.failures and time.monotonic() - began < CHORE_SECONDS
        self._failures_seen = self.health.failures
        if not is_sure:
            return
        for id in await self.database.write(live_rows.mark_lost, LOST_SECONDS, [*host.live, *self.unsaved]):
            log.warning("Call %s is marked as lost, since its process has stopped writing.", id)
        if host.webhooks and not host.webhooks.is_gone:
            for delivery in await self.database.write(shared.adopt_webhooks, self._name, LOST_SECONDS):
                host.webhooks.send(delivery)
        if host.can_report:
            for record in await self.database.write(live_rows.adopt_reports, self._name, LOST_SECONDS):
                # It may have ended well, while the database was away.
                is_in_doubt = record.outcome == LOST and self._folder
                host.adopt(await on_thread(folder.as_it_ended, self._folder, record) if is_in_doubt else record)

    def _hold(self, connection: Connection, webhooks: list[str], reports: list[str]) -> None:
        shared.sweep(connection)
        shared.hold_webhooks(connection, webhooks)
        live_rows.hold_reports(connection, reports)

    def _release(self, connection: Connection, reports: list[str]) -> None:
        """The next host need not wait for them."""
        shared.release_webhooks(connection, self._name)
        live_rows.hold_reports(connection, reports, release=True)

    async def _check_disks(self) -> None:
        file = self.database.file
        for place in filter(None, (self._folder, file and file.path.parent)):
            if await on_thread(is_full, place):
                raise DiskFull(place)
        if file and not self._writing.locked():
            async with self._writing:
                await on_thread(file.keep_reserve)

    async def _expire(self, days: float) -> None:
        until = datetime.fromtimestamp(await self.database.read(sql.now), UTC) - timedelta(days=days)
        if count := await self.erase_all(CallQuery(until=until), search_folder=not self._is_folder_taken_in):
            log.info("Deleted %d calls that were over %g days old", count, days)

    async def _calls_without_rows(self) -> AsyncIterator[list[CallRecord]]:
        if not self._folder:
            return
        in_folder = await on_thread(folder.names_in, self._folder)
        names = sorted(in_folder - await self.database.read(calls.recordings), reverse=True)
        for start in range(0, len(names), calls.BATCH):
            yield await on_thread(folder.read_calls, self._folder, names[start : start + calls.BATCH])
