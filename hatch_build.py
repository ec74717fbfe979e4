"""Builds the page into every wheel."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PAGE = "kame_agent/web/static"


class PageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # It serves the checkout's own build, which `make setup` makes.
            return
        root = Path(self.root)
        if npm := shutil.which("npm"):
            page = self._build(npm, root / "frontend")
        elif not ((page := root / "agent" / PAGE) / "index.html").is_file():
            raise RuntimeError("Building kame-agent's page needs npm. Install Node.js 20.19 or later, and try again.")
        build_data["force_include"][str(page)] = PAGE

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _build(self, npm: str, source: Path) -> Path:
        """In a copy, so that building a wheel changes nothing in the checkout."""
        copy = Path(self._scratch.name, "frontend")
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("node_modules"))
        subprocess.run([npm, "ci", "--include=dev", "--no-audit", "--no-fund"], cwd=copy, check=True)
        subprocess.run([npm, "run", "build", "--", "--outDir", "dist"], cwd=copy, check=True)
        return copy / "dist"
