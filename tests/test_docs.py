import re
import shlex
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest
import typer
from pydantic import ValidationError

from kame_agent.cli import app
from kame_agent.settings import Settings
from kame_engine.errors import KameError

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "deploy" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in read(PAGES[0])] == []


def test_pages_that_the_source_names_exist():
    found = subprocess.check_output(["git", "grep", "-hoE", r"docs/[a-z-]+\.md"], cwd=ROOT, text=True)
    assert [name for name in set(found.split()) if not (ROOT / name).exists()] == []


def test_the_architectures_paths_exist():
    paths = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", read(ROOT / "docs" / "architecture.md")))
    missing = [path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "agent/kame_agent"))]
    assert set(missing) <= {"agent/kame_agent/web/static/"}  # It is built.


def test_commands_have_the_flags_that_the_manual_gives_them():
    blocks = "".join(block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", read(page), re.DOTALL))
    lines = re.findall(r"(?:^|\s)kame (\w.*)", blocks.replace("\\\n", ""))
    assert lines
    kame = typer.main.get_command(app)
    for line in lines:
        command, words = kame, shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_every_setting_is_in_the_manual():
    manual = read(ROOT / "docs" / "configuration.md").lower().replace("-", "_")
    assert [name for name in Settings.model_fields if f"{name}`" not in manual] == []


NAMED = {
    name for page in (*PAGES, ROOT / ".env.example") for name in re.findall(r"\b[A-Z]{2,}(?:_[A-Z]+)+\b", read(page))
}
DOCUMENTED = sorted(name for name in NAMED if name.startswith(("KAME_", "LIVEKIT_", "TWILIO_")))
NOT_OURS = {"CRM_KEY", "DIARY_KEY", "PERSONAPLEX_URL", "PUBLIC_URL", "YOUR_SIP_HOST"}
"""Placeholders in examples, and a variable of another program."""
LIBRARIES = (
    "livekit/agents/utils",
    "livekit/plugins",
    "huggingface_hub",
    "openai/lib/azure.py",
    "google/auth/environment_vars.py",
)


def test_every_other_documented_variable_is_named_by_our_source_or_by_the_library_that_it_is_for():
    places = [ROOT / name for name in ("agent", "kame_engine", "deploy")]
    places += [Path(sysconfig.get_path("purelib"), name) for name in LIBRARIES]
    files = [file for place in places for file in (place, *place.rglob("*")) if file.suffix in (".py", ".yaml")]
    source = "".join(map(read, files))
    others = NAMED - {*DOCUMENTED, *NOT_OURS}
    assert len(others) > 20 and [name for name in others if not re.search(rf"""["'{{]{name}\b""", source)] == []


@pytest.mark.parametrize("name", DOCUMENTED)
def test_every_documented_variable_is_read(name, monkeypatch):
    """It changes the settings, or is refused by them, or else the source looks it up by that very name."""
    usual = Settings()
    monkeypatch.setenv(name, "1")
    with suppress(KameError, ValidationError):
        if Settings() == usual:
            sources = (ROOT / ("tests" if name.startswith("KAME_TEST_") else "agent")).rglob("*.py")
            assert any(re.search(rf"""(environ\.get\(|environ\[|= )["']{name}["']""", read(each)) for each in sources)
