"""Downloads from the Hugging Face hub, with progress and with errors that say what to do."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from kame_engine.errors import KameError
from kame_engine.protocol import Progress

log = logging.getLogger(__name__)

LOG_SECONDS = 10
"""How often progress is logged where there is no terminal for a bar."""


class NotInRepository(KameError):
    """The repository is there, and is known to lack the file."""


def fetch_file(repo: str, filename: str, report: Callable[[Progress], None], revision: str | None = None) -> Path:
    """The file's path in the hub's cache. `HF_TOKEN`, `HF_HOME` and `HF_HUB_OFFLINE` work as usual."""
    name = f"{repo}@{revision}" if revision else repo
    try:
        return Path(hf_hub_download(repo, filename, revision=revision, tqdm_class=_bar(f"{repo}/{filename}", report)))
    except errors.LocalEntryNotFoundError as error:
        if _known_absent(repo, filename, revision):
            raise NotInRepository(f"{name} has no {filename}.") from None
        if constants.HF_HUB_OFFLINE:
            why = "HF_HUB_OFFLINE is set. Unset it for the first run"
        elif isinstance(error.__cause__, errors.HfHubHTTPError):
            why = f"the hub answered {error.__cause__.response.status_code}. Check the name and HF_TOKEN"
        else:
            why = "the hub can't be reached. Check the connection"
        raise KameError(f"{filename} of {name} is not in the cache, and {why}, or name a local folder.") from None
    except errors.EntryNotFoundError:
        raise NotInRepository(f"{name} has no {filename}.") from None
    except errors.GatedRepoError:
        raise KameError(f"{repo} is gated. Accept its terms at huggingface.co/{repo} and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise KameError(f"{repo} has no revision {revision!r}. Give a branch, tag or commit after the @.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise KameError(
            f"There is no folder or hub model named {repo!r}. Check the name, and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # Each transfer backend has errors of its own.
        raise KameError(
            f"Downloading {filename} of {name} failed: {error}. Check the connection and the disk, and run again."
        ) from error


def _known_absent(repo: str, filename: str, revision: str | None) -> bool:
    cached = try_to_load_from_cache(repo, filename, revision=revision)
    return cached is not None and not isinstance(cached, str)


def _bar(name: str, report: Callable[[Progress], None]) -> type[tqdm]:
    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(desc=name, disable=None)
            super().__init__(*args, **options)
            self._done = options.get("initial") or 0
            self._logged = -float("inf")

        def update(self, n: float | None = 1) -> bool | None:
            self._done += int(n or 0)
            report(Progress(f"Downloading {name}", self._done, int(self.total or 0)))
            if self.disable and time.monotonic() - self._logged > LOG_SECONDS:
                self._logged = time.monotonic()
                log.info("Downloading %s: %.0f of %.0f MB", name, self._done / 1e6, (self.total or 0) / 1e6)
            return super().update(n)

    return ReportingBar
