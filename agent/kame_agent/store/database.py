"""The connection to the database, whose work is never done on the event loop."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, QueuePool, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from kame_agent.store.health import NeedsAPerson
from kame_agent.store.sqlite_file import SqliteFile, is_full
from kame_agent.system.extras import install_line
from kame_agent.system.telemetry import observe
from kame_engine.errors import CallError, ErrorCode, KameError
from kame_engine.threads import on_own_thread

FILE_NAME = "calls.db"
ANSWER_SECONDS = 10
CLOSE_SECONDS = 2
MAX_THREADS = 8
_MIGRATION_LOCK = 0x6B616D65
_EXAMPLE = "Give one like postgresql://user:password@host/kame or sqlite:///calls.db."
_migrating = threading.Lock()
"""Alembic keeps its state in a module."""

_Result = TypeVar("_Result")


class DiskFull(NeedsAPerson):
    def __init__(self, place: object) -> None:
        remedy = "Free some of it, erase calls, or set --retain-days."
        super().__init__("the disk is full", f"The disk of {place} is full. {remedy}")


class Database:
    """It connects, and brings the tables up to date, when it is first used and for as long as that fails."""

    def __init__(self, url: str | None, folder: Path | None) -> None:
        self._engine, self.file = _engine(
            url or f"sqlite:///{Path(folder or '', FILE_NAME).resolve()}".replace("%", "%25").replace("?", "%3F")
        )
        self._is_current = False
        self._threads = asyncio.Semaphore(MAX_THREADS)
        self._running: set[asyncio.Future[Any]] = set()

    async def read(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Return `work(connection, *arguments)`, or raise `CallError` if the database fails or is slow."""
        return await self._ask(work, arguments, False, ANSWER_SECONDS)

    async def write(self, work: Callable[..., _Result], *arguments: Any, patient: bool = False) -> _Result:
        """As `read`, in one transaction that may write. A `patient` one waits for as long as the database takes."""
        return await self._ask(work, arguments, True, None if patient else ANSWER_SECONDS)

    async def on_file(self, work: Callable[[], _Result]) -> _Result:
        """Run one of the methods of `file`."""
        try:
            return await asyncio.shield(self._start(work))
        except (sqlite3.Error, OSError) as error:
            raise self._explained(error) from error

    async def aclose(self) -> None:
        """Let work that was given up on finish first. SQLite folds its log into the file only at the last close."""
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_SECONDS)
        self._engine.dispose()

    async def _ask(self, work: Callable[..., _Result], arguments: Any, writes: bool, seconds: float | None) -> _Result:
        try:
            async with asyncio.timeout(seconds):
                await self._threads.acquire()
                running = self._start(lambda: self._run(work, arguments, writes))
                running.add_done_callback(lambda _: self._threads.release())
                return await asyncio.shield(running)
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            raise self._explained(getattr(error, "orig", None) or error) from error

    def _explained(self, error: Exception) -> CallError:
        observe("store_errors")
        reason = str(error).partition("\n")[0][:200] or "it does not answer"
        kind, path = getattr(error, "sqlite_errorname", ""), self.file and self.file.path
        if path and kind.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return NeedsAPerson(
                "the database is damaged",
                f"{path} is damaged ({reason}). Stop the server, move it away with its -wal and -shm files, and put"
                " any backup in its place. At the next start, recorded calls are listed again from their files.",
            )
        if (
            path
            and kind.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"))
            and (kind == "SQLITE_FULL" or is_full(path.parent))
        ):
            return DiskFull(path.parent)
        return CallError(ErrorCode.UNREACHABLE, f"The database can't be used ({reason}). Check it and its address.")

    def _start(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        self._running.add(running := asyncio.wrap_future(on_own_thread(work)))
        running.add_done_callback(self._forget)
        return running

    def _forget(self, running: asyncio.Future[Any]) -> None:
        self._running.discard(running)
        running.exception()  # Nobody may be waiting for it any more.

    def _run(self, work: Callable[..., _Result], arguments: Any, writes: bool) -> _Result:
        if not self._is_current:
            if self.file and is_full(self.file.path.parent):  # Even reading needs a little, for the log's index.
                self.file.make_room()
            with _migrating, self._engine.execution_options(writes=True).begin() as connection:
                _migrate(connection)
            self._is_current = True
        with self._engine.execution_options(writes=writes).begin() as connection:
            return work(connection, *arguments)


def _engine(address: str) -> tuple[Engine, SqliteFile | None]:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError) as error:
        raise KameError(f"--database is not a database's address. {_EXAMPLE}") from error
    if url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
        return _sqlite(file := SqliteFile(Path(url.database).resolve())), file
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise KameError(f"--database must be PostgreSQL or an SQLite file. {_EXAMPLE}")
    url = url.set(
        drivername="postgresql+psycopg", query={"connect_timeout": "5", "tcp_user_timeout": "20000", **url.query}
    )
    try:
        return create_engine(url, hide_parameters=True, pool_pre_ping=True), None
    except ImportError as error:
        raise KameError(f"PostgreSQL needs an extra. Install it: {install_line('postgres')}") from error


def _sqlite(file: SqliteFile) -> Engine:
    engine = create_engine("sqlite://", creator=file.connect, poolclass=QueuePool, hide_parameters=True)

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        # A transaction that only later asks for the lock fails at once if another has written meanwhile.
        connection.exec_driver_sql("begin immediate" if connection.get_execution_options().get("writes") else "begin")

    return engine


def _migrate(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":  # A fleet's hosts may start together.
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", f"{__package__}:migrations")
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise KameError(f"The database is from a later release ({error}). Upgrade kame-agent.") from error
