"""Hosts and calls for the store's tests: whole servers, or a bare `CallLog` that is fed reports."""

from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from sqlalchemy import func, select

from kame_agent.call import CallReport, Origin
from kame_agent.conversation.events import TranscriptUpdate
from kame_agent.conversation.oracle_config import Usage
from kame_agent.settings import Settings
from kame_agent.speakers.cascade import CascadeSpeaker
from kame_agent.store import calls
from kame_agent.store.call_log import CallLog
from kame_agent.store.database import Database
from kame_agent.store.record import CallQuery, CallRecord, Segment
from kame_agent.store.updates import Update
from tests.support.conversation import hum
from tests.support.processes import until
from tests.support.web import serving

SECRET = "whsec_" + "c2VjcmV0" * 4
NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)


@asynccontextmanager
async def host(**flags):
    async with serving(CascadeSpeaker(hum), **flags) as site:

        async def get(path="", **query):
            return await (await site.admin.get(f"/api/calls{path}", params=query)).json()

        async def ids(**query):
            return [each["id"] for each in (await get(**query))["data"]]

        async def ended(id):
            return record if (record := await get(f"/{id}")).get("live") is False else None

        site.get, site.ids, site.ended = get, ids, lambda id: until(lambda: ended(id))
        yield site


@asynccontextmanager
async def call_log(options=None, housekeeping=True, **flags):
    log = CallLog()
    log.options = lambda: options
    async with log.open(Settings(**flags, webhook_secret=SECRET), housekeeping):
        yield log


async def found(log, **query):
    return [each.id for each in (await log.page(CallQuery(**query))).data]


def said(key, text, start=0, role="user"):
    return TranscriptUpdate(role, str(key), text, True, start, start + 1)


def report(id, *segments, caller=None, **fields):
    plain = CallReport(id, Origin("phone", caller), "echo", NEW_YEAR, 1, "hung_up", None, segments, (), Usage(), ())
    return replace(plain, **fields)


def live(id, *segments, **fields):
    return Update(report(id, *segments, **fields), live=True)


def ended(id, *segments, **fields):
    return Update(report(id, *segments, **fields), live=False)


async def put(database, *records):
    async with aclosing(Database(database, None)) as own:
        await own.write(calls.add, records)


async def execute(database, statement):
    async with aclosing(Database(database, None)) as own:
        await own.write(lambda connection: connection.exec_driver_sql(statement).close())


async def count(database, table):
    async with aclosing(Database(database, None)) as own:
        return await own.read(lambda connection: connection.scalar(select(func.count()).select_from(table)))


def old_call(id, days=0, text="", **fields):
    segments = [Segment(role="user", text=text, start=0, end=1)]
    return CallRecord(id=id, started=NEW_YEAR + timedelta(days=days), segments=segments, **fields)
