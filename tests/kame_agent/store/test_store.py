"""Stored calls, through the API, on SQLite and on PostgreSQL."""

import asyncio
import json
import sqlite3
from contextlib import aclosing, closing
from datetime import UTC, datetime
from unittest.mock import ANY

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from standardwebhooks import Webhook
from typer.testing import CliRunner

from kame_agent.cli.calls import calls as command
from kame_agent.store import archive, tables, webhooks
from kame_agent.store.database import Database
from kame_engine.errors import KameError
from tests.kame_agent.store.hosts import SECRET, count, host, old_call, put
from tests.support import SPEECH
from tests.support.audio import tone
from tests.support.browser import write_wav
from tests.support.openai_server import OpenAIServer, using_tools
from tests.support.processes import until
from tests.support.receiver import receiving
from tests.support.web import Typist

TOOLS = """
import asyncio
from kame_agent.tools import function_tool

@function_tool
async def look_up() -> str:
    await asyncio.sleep(0.5)
    return "It is free."
"""


def leave_released_recording(folder, name="20260102T030405Z-0123456789ab"):
    """As the first release wrote it."""
    segments = [
        {"role": "user", "text": "Grüße <b>aus</b> Köln", "start": 0.24, "end": 1.0},
        {"role": "agent", "text": " Hello.", "start": 1.2, "end": 1.6},
    ]
    record = {
        "version": 1,
        "call": name[-12:],
        "started": "2026-01-02T03:04:05+00:00",
        "model": "cpu",
        "segments": segments,
    }
    (folder / f"{name}.json").write_text(json.dumps(record, ensure_ascii=False, indent=2), encoding="utf-8")
    write_wav(folder / f"{name}.wav", tone(440, 4))  # In stereo, that is 2 s.
    return segments


async def test_the_migrations_make_the_tables_that_the_code_uses(database):
    def differences(connection):
        return compare_metadata(
            MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE}), tables.metadata
        )

    async with aclosing(Database(database, None)) as own:
        assert await own.read(differences) == []
        await own.write(lambda connection: connection.exec_driver_sql("update kame_version set version_num = '99'"))
    with pytest.raises(KameError, match="later release"):
        async with host(database=database):
            pass


async def test_a_calls_row_is_written_as_it_goes_and_is_its_report(database, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    async with (
        OpenAIServer.start(using_tools(lambda said: ("look_up", {}))) as llm,
        host(
            database=database, record=tmp_path, stt="none", llm_base_url=llm.url, tools=[f"{tmp_path}/tools.py"]
        ) as site,
        host(database=database) as other,
    ):
        async with Typist.call(site.http) as caller:
            await caller.type("Is Monday\x00 free? \ud800")
            await caller.hears("It is free.")
            assert await until(lambda: other.ids(q="monday it", live="true")) == [caller.id]
            assert (await other.admin.post(f"/api/calls/{caller.id}/say", json={"text": "Hold on."})).status == 202
            await caller.hears("Hold on.")
            assert (await other.admin.delete(f"/api/calls/{caller.id}")).status == 409
            assert (await other.admin.post(f"/api/calls/{caller.id}/hangup")).status == 202
            record = await other.ended(caller.id)
        assert (record["way_in"], record["outcome"], record["ended_by"]) == ("websocket", "hung_up", "operator")
        assert (record["segments"][0]["role"], record["tool_calls"][0]["result"]) == ("user", "It is free.")
        assert record["usage"]["requests"] == 2 and record["seconds"] > 0
        (turn,) = record["turns"]
        assert turn["tools"] >= 0.4 and turn["llm"] > 0

        audio = await site.admin.get(f"/api/calls/{caller.id}/audio", headers={"Range": "bytes=8-11"})
        assert (audio.status, await audio.read()) == (206, b"WAVE")
        assert (await other.admin.get(f"/api/calls/{caller.id}/audio")).status == 404
        assert (await other.admin.delete(f"/api/calls/{caller.id}")).status == 204
        await until(lambda: not list(tmp_path.glob(f"*{caller.id}*")))
        assert await site.ids() == [] and await count(database, tables.terms) == 0


async def test_filters_search_and_pages(database):
    await put(
        database,
        old_call("a", 0, "A root canal, s'il vous plaît", caller="+15105550123", assistant="north"),
        old_call("b", 1, "Canal Street 100%", caller="+15105550124", assistant="south"),
        old_call("c", 2, "東京 root", caller="15105550123", assistant="south"),
        *(old_call(f"d{number}", 3) for number in range(5)),
    )
    async with host(database=database) as site:
        for query, found in [
            ({"q": "ROOT"}, "ca"),
            ({"q": "canal root"}, "a"),
            ({"q": "plait"}, "a"),
            ({"q": "東京"}, "c"),
            ({"q": '100% "OR'}, ""),
            ({"q": "%"}, ""),
            ({"q": "root", "assistant": "south"}, "c"),
            ({"caller": " 1 (510) 555-0123"}, "ca"),
            ({"since": "2026-01-02", "until": "2026-01-03T01:00:00+01:00"}, "b"),
            ({"live": "true"}, ""),
        ]:
            assert "".join(await site.ids(**query)) == found, query
        await put(database, old_call("e", -1, "Well, " * 40 + "my Crown broke."))
        assert (await site.get(q="crown"))["data"][0]["preview"] == "…" + "Well, " * 4 + "my Crown broke."
        assert (await site.admin.delete("/api/calls/e")).status == 204
        async with Typist.call(site.http) as caller:
            pages = [await site.get(limit=2)]
            while pages[-1]["next"]:
                pages.append(await site.get(limit=2, cursor=pages[-1]["next"]))
        listed = [each["id"] for page in pages for each in page["data"]]
        assert (listed[0], sorted(listed[1:6]), listed[6:]) == (
            caller.id,
            ["d0", "d1", "d2", "d3", "d4"],
            ["c", "b", "a"],
        )
        for query in ({"limit": 0}, {"cursor": "x"}, {"since": "soon"}, {"caller": "Ana"}, {"callr": "1"}):
            assert next(iter(query)) in (await site.get(**query))["message"]
        assert (
            (await site.admin.delete("/api/calls")).status
            == (await site.admin.delete("/api/calls?caller=")).status
            == 400
        )
        assert await (await site.admin.delete("/api/calls", params={"caller": "+15105550123"})).json() == {"deleted": 2}
        assert await site.ids(q="canal") == ["b"]


async def test_an_erased_calls_words_are_nowhere_in_the_folder(tmp_path):
    async with host(record=tmp_path, greeting="Xylophonic.") as site:
        async with Typist.call(site.http) as caller:
            await caller.hears("Xylophonic.")
        await site.ended(caller.id)
        assert (await site.admin.delete(f"/api/calls/{caller.id}")).status == 204
        await until(lambda: not list(tmp_path.glob(f"*{caller.id}*")))
    assert {each.name: each.stat().st_mode & 0o77 for each in tmp_path.iterdir()} == {
        "calls.db": 0,
        "calls.db-reserve": 0,
    }
    assert b"xylophonic" not in (tmp_path / "calls.db").read_bytes().lower()


async def test_what_is_said_during_the_notice_can_be_left_out(tmp_path):
    flags = {"notice": "Recorded.", "notice_audio": SPEECH / "01.wav", "record_after_notice": True, "greeting": "Hi."}
    async with host(record=tmp_path, **flags) as site:
        async with Typist.call(site.http) as caller:
            await caller.type("My secret")
            await caller.hears("Hi.")
        record = await site.ended(caller.id)
    assert record["notice_heard"] and [each["text"].strip() for each in record["segments"]] == ["Hi."]


async def test_released_recordings_are_listed_whole_and_untouched_until_they_are_too_old(database, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    segments = leave_released_recording(folder)
    leave_released_recording(folder, damaged := f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-ba9876543210")
    (folder / f"{damaged}.json").write_text("{")
    (folder / "notes.json").write_text("{}")
    before = {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.iterdir()}
    for _ in range(2):
        async with host(database=database, record=folder) as site:
            assert await until(site.ids) == ["ba9876543210", "0123456789ab"]
            assert await site.ids(q="koln") == ["0123456789ab"]
            record = await site.get("/0123456789ab")
            assert (record["segments"], record["seconds"], record["model"]) == (segments, 2, "cpu")
    assert before == {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.iterdir()}
    async with host(database=database, record=folder, retain_days=1) as site:
        await until(lambda: count(database, tables.erasures))  # The files go first, and then the row.
        assert await site.ids() == ["ba9876543210"] and len(list(folder.iterdir())) == 3


async def test_a_dead_hosts_calls_are_marked_as_lost_and_announced(database, monkeypatch):
    monkeypatch.setattr(archive, "LOST_SECONDS", 0.5)
    await put(database, old_call("a", text="last words", live=True))
    async with receiving() as receiver, host(database=database, webhook=receiver.url, webhook_secret=SECRET) as site:
        record = await site.ended("a")
        assert (record["outcome"], record["segments"][0]["text"]) == ("lost", "last words")
        await until(lambda: receiver.posts)
    assert json.loads(receiver.posts[0].body) == {"type": "call.ended", "timestamp": ANY, "data": record}


@pytest.mark.parametrize("kind", ["locked", "absent"])
async def test_calls_go_on_without_the_database_and_their_writes_wait_or_are_counted(
    kind, request, tmp_path, monkeypatch
):
    monkeypatch.setattr(archive, "MAX_WAITING", 2)
    postgres = kind == "absent" and request.getfixturevalue("postgres")
    database = postgres.new_database() if postgres else f"sqlite:///{tmp_path}/own.db"
    async with host(database=database, greeting="Hello.") as site:
        with closing(sqlite3.connect(tmp_path / "own.db", timeout=60, isolation_level=None)) as lock:
            await asyncio.to_thread(postgres.stop) if postgres else lock.execute("begin immediate")
            try:
                ids = []
                for _ in range(3):
                    async with Typist.call(site.http) as caller:
                        await caller.hears("Hello.")
                        assert await site.ids(live="true") == [caller.id]
                    ids.append((await site.ended(caller.id))["id"])
                assert "kame_lost_writes_total 1.0" in await (await site.http.get("/metrics")).text()
            finally:
                if postgres:
                    await asyncio.to_thread(postgres.start)
        await until(lambda: not site.host.calls.archive.unsaved)
        assert (await site.ids(live="false"))[:2] == ids[:0:-1]


async def test_webhooks_are_signed_and_retried_with_no_store():
    async with receiving(500) as receiver, host(webhook=receiver.url, webhook_secret=SECRET, greeting="Hi.") as site:
        async with Typist.call(site.http) as caller:
            await until(lambda: len(receiver.posts) >= 3)
            receiver.status = 204
            await until(lambda: receiver.posts[-1].status == 204)
            await caller.hears("Hi.")
        await until(lambda: b"call.ended" in receiver.posts[-1].body)
    *started, ended = [Webhook(SECRET).verify(each.body, each.headers) for each in receiver.posts]
    assert {each["type"] for each in started} == {"call.started"}
    assert len({each.headers["webhook-id"] for each in receiver.posts}) == 2
    assert (ended["data"]["id"], ended["data"]["segments"][0]["text"]) == (caller.id, "Hi.")


async def test_webhooks_survive_a_restart_unless_their_call_is_erased_and_are_given_up_in_the_end(
    database, monkeypatch
):
    monkeypatch.setattr(webhooks, "LAST_CHANCE_SECONDS", 0)
    async with receiving(503) as receiver:
        flags = {"database": database, "webhook": receiver.url, "webhook_secret": SECRET}

        async def call(site):
            async with Typist.call(site.http) as caller:
                pass
            return (await site.ended(caller.id))["id"]

        async def none_wait():
            return not await count(database, tables.webhooks)

        async with host(**flags) as site:
            kept, erased = await call(site), await call(site)
            await site.admin.delete(f"/api/calls/{erased}")
        receiver.status = 200
        async with host(**flags) as site:
            await until(none_wait)
            taken = [json.loads(each.body) for each in receiver.posts if each.status == 200]
            assert sorted((each["type"], each["data"]["id"]) for each in taken) == [
                ("call.ended", kept),
                ("call.started", kept),
            ]
            monkeypatch.setattr(webhooks, "RETRY_SECONDS", 0.2)
            receiver.status = 302
            await call(site)

            async def given_up():
                return "kame_failed_webhooks_total 2.0" in await (await site.http.get("/metrics")).text()

            await until(given_up)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"database": "calls.db"}, "not a database's address"),
        ({"database": "mysql://me:hunter2@localhost/x"}, "PostgreSQL or an SQLite file"),
        ({"retain_days": 3}, "needs stored calls"),
        ({"webhook": "http://127.0.0.1:1"}, "KAME_WEBHOOK_SECRET"),
        ({"webhook": "http://127.0.0.1:1", "webhook_secret": "not base64!"}, "KAME_WEBHOOK_SECRET"),
        ({"webhook": "http://127.0.0.1:1", "webhook_secret": "whsec_" + "c2VjcmV0" * 3}, "24 bytes or more"),
        ({"webhook": "example.com", "webhook_secret": SECRET}, "not an address"),
        ({"admin_key": "same", "api_key": "same"}, "Give it another value"),
    ],
)
async def test_a_bad_set_up_is_refused_at_once(flags, message):
    with pytest.raises(KameError, match=message):
        async with host(**flags):
            pass


async def test_the_terminal_lists_shows_and_deletes_in_a_folder_or_on_a_server(tmp_path):
    def kame(*arguments):
        return asyncio.to_thread(CliRunner().invoke, command, [*map(str, arguments)], env={"KAME_ADMIN_KEY": "admin"})

    leave_released_recording(tmp_path)
    assert (await kame("list", "--record", tmp_path, "--search", "köln")).stdout.startswith("0123456789ab  2026-01-0")
    async with host(record=tmp_path, admin_key="admin") as site:
        assert "0.24  user: Grüße <b>aus</b> Köln" in (await kame("show", "0123456789ab", "--server", site.url)).stdout
        assert (await kame("delete", "0123456789ab", "--server", site.url)).stdout == "Deleted: 1\n"
        assert "no such call" in str((await kame("show", "0123456789ab", "--server", site.url)).exception)
    assert not list(tmp_path.glob("2026*"))
