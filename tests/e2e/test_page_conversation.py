"""A spoken question and its answer, through the page, the real recogniser, LLM and CPU voice."""

import asyncio
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect
from yarl import URL

from kame_agent.livekit_server import free_port
from kame_agent.local.catalog import CPU_TIER
from kame_agent.local.cores import Cores
from kame_agent.local.store import converted
from kame_agent.local.whisper import Whisper
from kame_agent.web.tls import own_certificate_folder, tls_context
from kame_engine.frames import SAMPLE_RATE, silence
from tests.support import SPEECH, missing, models
from tests.support.audio import read_audio
from tests.support.browser import PHONE, build_page, start_browser, visit, without_udp, write_wav
from tests.support.network import ADDRESS
from tests.support.processes import start_process
from tests.support.web import start_serve, wait_until_idle

PROXY = """
daemon off; master_process off; pid {folder}/pid; error_log stderr notice;
events {{}}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen {address}:{port} ssl;
    ssl_certificate {keys}/cert.pem;
    ssl_certificate_key {keys}/key.pem;
    location /kame/ {{
      proxy_pass http://127.0.0.1:{upstream}/;
      proxy_http_version 1.1;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection $http_connection;
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-For $remote_addr;
    }}
  }}
}}
"""
ANSWER = re.compile("paris", re.IGNORECASE)


@pytest.fixture(scope="module")
def recognise(network):
    with network.outside(), ThreadPoolExecutor(1) as thread:
        build_page()
        models.prepare()
        folder = thread.submit(asyncio.run, converted(CPU_TIER.stt, "stt", lambda progress: None)).result()
    whisper = Whisper(folder, "en", Cores(shared=True), compute_type="int8", intra_threads=1)

    def words(audio):
        loud = np.flatnonzero(np.abs(audio) > 0.05)
        speech = audio[max(loud[0] - 2_400, 0) : loud[-1]][: 9 * SAMPLE_RATE] if len(loud) > 1 else silence()
        at_16k = np.interp(np.arange(0, len(speech), 1.5), np.arange(len(speech)), speech).astype(np.float32)
        return whisper.transcribe(at_16k, threading.Event())

    return words


@pytest.fixture(scope="module")
def serve(recognise):
    """One server that is both at localhost and, by the proxy, at a public address."""
    if not shutil.which("livekit-server"):
        missing("livekit-server", "`.ci/run` installs it.")
    public = f"https://{ADDRESS}:{free_port()}/kame"
    speaker = ("--model", "cpu", "--voice", models.voice_file())
    with start_serve(*speaker, "--livekit", "--public-url", public, "--drafts", "show") as running:
        yield running


@pytest.fixture(scope="module")
def browser(serve, tmp_path_factory):
    question = np.concatenate([silence(4 * SAMPLE_RATE), read_audio(SPEECH / "01.wav"), silence(25 * SAMPLE_RATE)])
    with start_browser(write_wav(tmp_path_factory.mktemp("browser") / "question.wav", question)) as running:
        yield running


def converse(visitor, serve, recognise, transport):
    visitor.call()
    expect(visitor.figure("Connection")).to_have_text(transport)
    expect(visitor.said("user").filter(has_text="capital of France").first).to_be_visible()
    expect(visitor.transcript.locator(".agent[aria-busy=false]").filter(has_text=ANSWER).first).to_be_visible()
    expect(visitor.page.get_by_role("region", name="Oracle")).to_contain_text(ANSWER)
    expect(visitor.figure("Delay")).to_have_text(re.compile(r"\d+ ms"))
    visitor.page.wait_for_timeout(1_000)  # The tap works in blocks.
    heard = visitor.heard()
    visitor.type("Thank you.")
    expect(visitor.said("user").filter(has_text="Thank you.")).to_be_visible()
    visitor.button("Hang up").click()
    wait_until_idle(serve)
    assert ANSWER.search(recognise(heard))
    assert {URL(url).origin() for url in visitor.requests} == {URL(visitor.page.url).origin()}


@pytest.mark.parametrize("transport", ["LiveKit", "WebRTC", "WebSocket"])
def test_a_question_is_answered_in_text_and_speech(browser, serve, recognise, transport):
    with visit(browser, f"{serve.url}/?{URL(serve.link).query_string}&transport={transport.lower()}") as visitor:
        converse(visitor, serve, recognise, transport)


@contextmanager
def proxy(serve, folder):
    if not shutil.which("nginx"):
        missing("nginx", "Install it, as with `apt-get install nginx-light`.")
    tls_context("auto", [ADDRESS])
    places = {"address": ADDRESS, "port": URL(serve.link).port, "upstream": serve.port}
    (folder / "nginx.conf").write_text(PROXY.format(folder=folder, keys=own_certificate_folder([ADDRESS]), **places))
    with start_process(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]) as nginx:
        nginx.wait_for_log("event method")
        yield


def test_a_phone_behind_nginx_with_no_udp_falls_back_to_a_websocket(browser, serve, recognise, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with proxy(serve, tmp_path), visit(browser, serve.link, without_udp, **PHONE) as visitor:
        converse(visitor, serve, recognise, "WebSocket")
        assert any("/kame/api/webrtc" in url for url in visitor.requests)
