import pytest

from kame_agent.call import CallOptions
from kame_agent.web.choices import read_choices
from kame_engine.errors import KameError
from kame_engine.protocol import Sampling
from tests.support.web import refusal, serving

EXPOSED = [{"host": "0.0.0.0"}, {"public_url": "https://kame.example"}, {"gradio_tunnel": True}]
KEYED_ROUTES = [
    ("GET", "/api/chat"),
    ("POST", "/api/webrtc"),
    ("DELETE", "/api/webrtc/some"),
    ("POST", "/api/token"),
    ("GET", "/metrics"),
]


@pytest.mark.parametrize("flags", [*EXPOSED, {"api_key": "a chosen key"}], ids=str)
async def test_every_call_route_needs_the_key(flags):
    async with serving(ice_servers=["turn:user:hidden@127.0.0.1:3478"], **flags) as site:
        for method, path in KEYED_ROUTES:
            for query in ({}, {"key": "wrong"}, {"key": ""}, {"key": "é"}):
                assert (await site.http.request(method, path, params=query)).status == 401
        assert await refusal(site.http.ws_connect("/api/chat", params={"key": site.key})) == 101
        assert await refusal(site.http.ws_connect("/api/chat", headers={"Authorization": f"Bearer {site.key}"})) == 101
        assert await (await site.http.get("/api/info")).json() == {"version": 1, "state": "ready", "authorized": False}
        info = await (await site.http.get("/api/info", params={"key": site.key})).json()
        assert info["ice_servers"] == [{"urls": "turn:127.0.0.1:3478", "username": "user", "credential": "hidden"}]
        assert info["caller_options"] == ("all" if "api_key" in flags else "sampling")
        assert [(await site.http.get(path)).status for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Origin": "http://["},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "localhost.other.example"},
        {"X-Forwarded-For": "203.0.113.9"},
    ],
    ids=str,
)
async def test_another_site_cannot_use_a_local_server(headers):
    async with serving() as site:
        assert await refusal(site.http.ws_connect("/api/chat", headers=headers)) == 403
        for method, path in [*KEYED_ROUTES, ("GET", "/api/info"), ("OPTIONS", "/api/token")]:
            response = await site.http.request(method, path, headers=headers)
            assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
        assert await refusal(site.http.ws_connect("/api/chat", origin=site.url)) == 101


async def test_an_allowed_origin_gets_cors(monkeypatch):
    monkeypatch.setenv("KAME_ALLOWED_ORIGINS", "https://app.example/, http://localhost:3000")
    async with serving() as site:
        headers = {"Origin": "https://app.example"}
        preflight = await site.http.options("/api/webrtc", headers=headers)
        assert preflight.status == 204 and "Authorization" in preflight.headers["Access-Control-Allow-Headers"]
        refused = await site.http.post("/api/webrtc", headers=headers)
        for response in (preflight, refused):
            assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"
        assert "Location" in refused.headers["Access-Control-Expose-Headers"]
        assert await refusal(site.http.ws_connect("/api/chat", origin="http://localhost:3000")) == 101
        assert await refusal(site.http.ws_connect("/api/chat", origin="http://app.example")) == 403


async def test_calls_are_limited_for_each_client_behind_a_proxy():
    async with serving(public_url="https://kame.example", max_calls_per_client=1) as site:

        def call(forwarded):
            return site.http.ws_connect("/api/chat", params={"key": site.key}, headers={"X-Forwarded-For": forwarded})

        first = await call("203.0.113.1")
        assert await refusal(call("203.0.113.1")) == 429
        assert await refusal(call("198.51.100.7, 203.0.113.1")) == 429
        assert await refusal(call("203.0.113.2")) == 101
        await first.close()
        await site.wait_for_calls(0)
        while (status := await refusal(call("203.0.113.1"))) == 429:
            pass
        assert status == 101


@pytest.mark.parametrize(
    ("allowed", "instructions", "temperature"), [("all", "theirs", 1), ("sampling", "ours", 1), ("none", "ours", None)]
)
@pytest.mark.parametrize("name", ["instructions", "text_prompt"])
def test_callers_choose_only_what_is_allowed(allowed, instructions, temperature, name):
    options = read_choices({name: "theirs", "temperature": "1"}, allowed).apply(CallOptions(instructions="ours"))
    assert (options.instructions, options.sampling) == (instructions, Sampling(temperature, temperature))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"allowed_origins": ["app.example"]}, "--allow-origin can't be"),
        ({"allowed_origins": ["*"]}, "Set KAME_API_KEY"),
        ({"public_url": "kame.example"}, "--public-url can't be"),
        ({"ice_servers": ["turn:127.0.0.1"]}, "--ice-server can't be"),
        ({"ice_servers": ["http://user:hidden@127.0.0.1"]}, "--ice-server can't be 'http:127.0.0.1'"),
        ({"static": "/no/such/folder"}, "has no index.html"),
    ],
)
async def test_bad_settings_are_named(flags, words):
    with pytest.raises(KameError, match=words):
        async with serving(**flags):
            pass
