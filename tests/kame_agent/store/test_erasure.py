"""Erasing, and stores that are full, busy or damaged."""

import asyncio
import os
import random
import shutil
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest

from kame_agent.call import CallOptions, Origin
from kame_agent.store import archive, calls, sqlite_file, tables
from kame_agent.store.database import Database
from kame_agent.store.record import CallQuery
from kame_engine.errors import CallError
from tests.kame_agent.store.hosts import call_log, count, ended, execute, found, host, live, old_call, put, said
from tests.support import missing
from tests.support.conversation import converse
from tests.support.processes import until


def contents(folder):
    """Read by another process, since closing a database's file here would drop this one's locks on it."""
    return subprocess.run(["cat", *folder.iterdir()], capture_output=True).stdout


async def probes(site):
    answers = [await site.http.get(path) for path in ("/healthz", "/readyz")]
    return [(each.status, await each.text()) for each in answers]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounting = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mounting, capture_output=True).returncode:
        missing("a small disk", "Run the tests as root on Linux, which can mount one.")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with suppress(OSError), (disk / "other").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4_096))


async def test_erasing_100_of_300_calls_leaves_none_of_their_words_or_numbers(tmp_path):
    chance = random.Random(0)
    words = [[f"zq{chance.getrandbits(40):010x}" for _ in range(chance.randrange(5, 60))] for _ in range(300)]
    async with call_log(record=tmp_path, housekeeping=False) as log:
        for number, own in enumerate(words):
            caller = f"+1510555012{number % 3}"
            for update in (live, ended):
                log.take(update(f"c{number}", said(0, " ".join(own)), caller=caller))
                if number % 10 == 0:
                    await log.archive.flush()
        await log.archive.flush()
        assert await log.erase(caller="+1 510 555 0120") == 100
        left = contents(tmp_path)
    assert not [word for own in words[::3] for word in own if word.encode() in left] and b"5550120" not in left
    assert all(own[0].encode() in left for own in words[1::3])


async def test_words_that_a_backup_holds_in_the_log_go_once_it_is_done(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "READER_SECONDS", 0.01)
    async with call_log(record=tmp_path) as log:
        log.take(ended("a", said(0, "xylophonic")))
        await log.archive.flush()
        with closing(sqlite3.connect(tmp_path / "calls.db", isolation_level=None)) as backup:
            backup.execute("begin").execute("select * from kame_calls").fetchall()
            assert await log.erase("a") == 1 and b"xylophonic" in contents(tmp_path)
        await until(lambda: b"xylophonic" not in contents(tmp_path))


@pytest.mark.parametrize("has_row", [False, True])
async def test_a_call_that_ended_only_in_its_files_comes_back_whole_and_is_erased_with_its_caller(tmp_path, has_row):
    origin = Origin("phone", "+15105550123", dialled="+15105550100")
    async with converse(None, record=tmp_path, origin=origin, assistant="north", metadata={"a": 1}) as line:
        line.call.typed("Hello")
        line.call.controls.context.result["booked"] = True
    report, database = line.call.report, f"sqlite:///{tmp_path}/calls.db"
    if has_row:
        await put(database, old_call(report.id, live=True, recording=report.recording))
        await execute(database, "update kame_calls set updated = 0")
    async with call_log(record=tmp_path) as log:
        await until(lambda: found(log, caller="+15105550123"))
        record = await log.get(report.id)
        assert (record.outcome, record.assistant, record.dialled) == ("hung_up", "north", "+15105550100")
        assert (record.metadata, record.result, record.preview) == ({"a": 1}, {"booked": True}, "Hello")
        (tmp_path / f"{report.recording}.json.part").touch()
        assert await log.erase(caller="+15105550123") == 1
    assert not list(tmp_path.glob(f"*{report.id}*"))


async def test_a_callers_erasure_reaches_calls_that_have_no_row_yet(tmp_path):
    async with converse(None, record=tmp_path, origin=Origin("phone", "+15105550123")):
        pass
    async with call_log(CallOptions(), record=tmp_path, housekeeping=False) as log:
        log.take(ended("unsaved", caller="+15105550123"))
        assert await log.erase(caller="+15105550123") == 2
        await log.archive.flush()
        assert await found(log) == [] and not list(tmp_path.glob("*.wav"))


async def test_a_filter_reads_numbers_as_everything_else_does(tmp_path, monkeypatch):
    numbers = {"us": "+15105551060", "uk": "+442079460000", "bare": "5105559999"}
    await put(f"sqlite:///{tmp_path}/calls.db", *(old_call(id, caller=each) for id, each in numbers.items()))
    async with call_log(record=tmp_path, housekeeping=False) as log:
        assert await found(log, caller="+44 (0)20 7946 0000") == ["uk"]
        assert await found(log, caller="(510) 555-9999") == ["bare"]
        assert await found(log, caller="(510) 555-1060") + await found(log, caller="020 7946 0000") == ["us", "uk"]
        for asking in (found(log, caller="(510) 555-1061"), log.erase(caller="(510) 555-1060")):
            with pytest.raises(CallError, match=r"caller can't be '\(510\) 555-106.', which is ambiguous"):
                await asking
        monkeypatch.setenv("KAME_PHONE_REGION", "US")
        assert await log.erase(caller="(510) 555-1060") == await log.erase(caller="510 555 9999") == 1


@pytest.mark.parametrize("by", ["request", "retention"])
@pytest.mark.parametrize("with_files", [False, True])
async def test_a_full_disk_is_told_by_the_probes_and_freed_by_erasing(small_disk, by, with_files):
    database = f"sqlite:///{small_disk}/calls.db"
    flags = {"record": small_disk} if with_files else {"database": database}
    names = [f"20260101T000000Z-{number:012x}" for number in range(6)]
    text = "" if with_files else "word " * 40_000
    await put(database, *(old_call(each[-12:], text=text, recording=each, caller="+15105550123") for each in names))
    for name in names if with_files else ():
        (small_disk / f"{name}.wav").write_bytes(bytes(200_000))
    async with host(**flags) as site:
        await until(
            lambda: (small_disk / "calls.db-reserve").exists() and not site.host.calls.archive._writing.locked()
        )
        fill(small_disk)
        site.host.calls.take(ended("new", said(0, "more " * 10_000), started=datetime.now(UTC)))
        await until(lambda: site.host.calls.fault)
        assert await probes(site) == [(status, "calls are not being kept: the disk is full") for status in (200, 503)]
        if by == "request":
            assert (await site.admin.delete(f"/api/calls/{names[0][-12:]}")).status == 204
            assert await (await site.admin.delete("/api/calls?caller=%2B15105550123")).json() == {"deleted": 5}
        else:
            await site.host.calls.archive._expire(30)
        await until(lambda: not (site.host.calls.fault or site.host.calls.archive.unsaved))
        assert await site.ids() == ["new"] and (await probes(site))[1] == (200, "ready")


async def test_a_server_that_starts_on_a_full_disk_expires_its_calls(small_disk):
    async with call_log(record=small_disk) as log:
        log.take(ended("a", said(0, "word " * 100_000)))
        await until((small_disk / "calls.db-reserve").exists)
    fill(small_disk)
    async with call_log(record=small_disk, retain_days=30) as log:

        async def is_empty():
            return not await found(log)

        await until(is_empty)


async def test_a_damaged_database_is_counted_and_named_with_its_remedy(tmp_path, caplog):
    (tmp_path / "calls.db").write_bytes(os.urandom(8_192))
    async with host(record=tmp_path) as site:
        await until(lambda: site.host.calls.fault)
        assert (await probes(site))[1] == (503, "calls are not being kept: the database is damaged")
        for text in (caplog.text, (await site.get())["message"]):
            assert f"{tmp_path}/calls.db is damaged" in text and "backup" in text
        assert "kame_store_errors_total 0" not in await (await site.http.get("/metrics")).text()


@pytest.mark.parametrize("garbage", ["'{\"id\": '", "'[]'"])
async def test_a_damaged_row_hurts_only_itself(database, garbage, caplog, monkeypatch):
    monkeypatch.setattr(archive, "LOST_SECONDS", 0)
    kept = old_call("kept", 300_000 // 24, "fine")
    await put(database, old_call("a", 0, "one", caller="+15105550123"), old_call("b", 1, "two"), kept)
    await put(database, old_call("c", 2, live=True))
    await execute(database, f"update kame_calls set record = {garbage} where id != 'kept'")
    async with call_log(database=database) as log:
        await until(lambda: found(log, live=False, since="2026-01-03", until="2026-01-04"))
        listed = (await log.page(CallQuery())).data
        assert [each.outcome for each in listed] == [None, "lost", "damaged", "damaged"]
        assert "row of call a is damaged" in caplog.text
        assert await log.erase(caller="+15105550123") == await log.erase("c") == 1
        await log.archive._expire(30)
        assert await found(log) == ["kept"] and await log.archive.database.read(calls.get, "kept") == kept
    assert await count(database, tables.terms) == 1


async def test_no_log_is_left_by_work_that_was_under_way_at_the_close(tmp_path):
    database, began = Database(None, tmp_path), threading.Event()
    chore = asyncio.create_task(database.write(lambda connection: began.set() or time.sleep(0.2)))
    await until(began.is_set)
    chore.cancel()
    await database.aclose()
    assert os.listdir(tmp_path) == ["calls.db"]
