"""What tests share."""

import os
from pathlib import Path

import pytest

DATA = Path(__file__).parent.parent / "data"
REFERENCE = DATA / "reference"
SPEECH = DATA / "speech"


def missing(what, remedy):
    """Fail in CI, where everything is installed; for a user, skip and say what to install."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing. {remedy}")
