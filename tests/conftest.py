"""Shared by every test. It imports little, so that the engine's tests run on a host with only the engine's packages."""

import os

import pytest


@pytest.fixture(autouse=True)
def _no_user_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("KAME_", "LIVEKIT_", "OPENAI_")) and not name.startswith("KAME_TEST_"):
            monkeypatch.delenv(name)
