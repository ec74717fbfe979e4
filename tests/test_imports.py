"""Which way imports point, and which processes stay light."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def test_the_engine_imports_nothing_of_the_agent():
    packages = {package for path in (ROOT / "kame_engine").rglob("*.py") for package in imported_by(path)}
    assert "torch" in packages
    assert not packages & {"kame_agent", "livekit"}


@pytest.mark.parametrize("root", [ROOT / "kame_engine", ROOT / "agent" / "kame_agent"], ids=lambda root: root.name)
def test_the_parts_of_a_package_import_one_way(root):
    needs = defaultdict(set)
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{root.name}."):
                needs[part] |= {node.module.split(".")[1]} - {part}
    assert len([*TopologicalSorter(needs).static_order()]) > 5  # A cycle raises, and names its parts.


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("kame_engine.client", {"torch"}),
        ("kame_agent.worker, kame_agent.oracle.tandem, kame_agent.files.batch", {"torch"}),
        ("livekit.plugins.kame, kame_agent.doctor.examination", {"torch"}),
        ("kame_agent.serve, kame_agent.standalone", {"torch", "livekit.agents"}),
        ("kame_agent.cli", {"torch", "numpy", "aiohttp", "av", "livekit.api", "livekit.rtc"}),
    ],
)
def test_what_must_start_quickly_imports_nothing_heavy(modules, unwanted):
    listing = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not unwanted & set(listing.split())


def test_the_livekit_namespace_stays_open_to_other_packages():
    assert not [*ROOT.glob("agent/__init__.py"), *ROOT.glob("agent/livekit/__init__.py")]
    assert not [*ROOT.glob("agent/livekit/plugins/__init__.py")]
