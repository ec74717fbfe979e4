"""Keeps a call's audio and transcript, in files that can be read at any moment and so after a crash too."""

import asyncio
import json
import logging
import struct
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from operator import itemgetter
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from kame_agent.audio.levels import to_pcm16
from kame_agent.call.observer import Observer, WatchedCall
from kame_agent.call.report import CallReport
from kame_agent.call.stored import stored_header, stored_report
from kame_agent.conversation.events import Event, TranscriptUpdate
from kame_agent.conversation.transcript import STORED_VERSION
from kame_agent.system.storage import create
from kame_agent.system.telemetry import observe
from kame_engine.errors import KameError
from kame_engine.frames import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_RATE, Samples
from kame_engine.threads import on_own_thread

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1
PIECE_FRAMES = int(FLUSH_SECONDS / FRAME_SECONDS)
TRANSCRIPT_BYTES_A_SECOND = 100_000
"""The file is written whole, so a longer one is written less often."""
MAX_WAITING_PIECES = 60
"""A minute, for a disk that stalls."""
UNFINISHED = ".json.part"
OWNER_ONLY = 0o600
_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
HEADER_BYTES = _WAV_HEADER.size
_JSON = json.JSONEncoder(ensure_ascii=False)


@cache
def prepare_folder(folder: Path) -> Path:
    """Find out at start-up, and not on the first call, whether recordings can be kept."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise KameError(f"Can't record into {folder}: {error.strerror}. Give --record a writable folder.") from error
    log.info("Every call's audio and transcript are kept in %s", folder)
    return folder.resolve()


class Recording(Observer):
    """Records one call. A thread does the writing, so that a slow or full disk costs the recording and never a call.

    That thread does nothing else, and makes few system calls: each time that it asks for the GIL, every call waits.
    """

    def __init__(self, folder: Path, after_notice: bool) -> None:
        self.name: str | None = None
        """Of its files, once it has begun."""
        self._folder = folder
        self._after_notice = after_notice
        self._frames = np.empty((PIECE_FRAMES, FRAME_SAMPLES, 2), np.float32)
        self._frame_count = 0
        self._pieces: SimpleQueue[bytes | None] = SimpleQueue()
        """Of the file's audio, and then None."""
        self._segments: dict[str, tuple[float, bytes]] = {}
        """Each one's start and JSON."""
        self._final: CallReport | None = None
        self._next_transcript = 0.0
        self._changed = True
        self._is_over = False
        self._writing: asyncio.Future[bool] | None = None

    def began(self, call: WatchedCall) -> None:
        if not self._after_notice:
            self._start(call)

    def notice_heard(self, call: WatchedCall) -> None:
        if self._after_notice:
            self._start(call)

    def frame(self, call: WatchedCall, caller: Samples, agent: Samples | None, delay: float) -> None:
        if not self._writing or self._is_over:
            return
        both = self._frames[self._frame_count]
        both[:, 0], both[:, 1] = caller, 0 if agent is None else agent
        self._frame_count += 1
        if self._frame_count < PIECE_FRAMES:
            return
        self._pieces.put(self._take_frames())
        if self._pieces.qsize() > MAX_WAITING_PIECES:
            log.warning("The recording %s ends early, because the disk can't keep up.", self._stem)
            observe("failed_recordings")
            self._finish()

    def event(self, call: WatchedCall, event: Event) -> None:
        if self._writing and isinstance(event, TranscriptUpdate) and event.start >= self._from:
            start, end = (round(each - self._from, 2) for each in (event.start, event.end))
            segment = {"role": event.role, "text": event.text, "start": start, "end": end}
            self._segments[event.segment_id] = start, _encoded(segment) if event.text else b""
            self._changed = True

    async def ended(self, report: CallReport) -> None:
        self._final, self._changed = report, True
        self._finish()
        if self._writing:
            await asyncio.shield(self._writing)

    def _start(self, call: WatchedCall) -> None:
        now, self._from = datetime.now(UTC), call.seconds
        self.name = f"{now:%Y%m%dT%H%M%SZ}-{call.id}"
        self._stem = self._folder / self.name
        self._header = stored_header(call.report_so_far(), live=True)
        del self._header["seconds"]
        self._details = {
            "version": STORED_VERSION,
            "call": call.id,
            "started": now.isoformat(timespec="seconds"),
        }
        self._writing = asyncio.wrap_future(on_own_thread(self._write))
        self._writing.add_done_callback(_count_failure)

    def _finish(self) -> None:
        self._is_over = True
        self._pieces.put(self._take_frames())
        self._pieces.put(None)

    def _write(self) -> bool:
        """Return whether it was written to its end."""
        try:
            with create(self._stem.with_suffix(".wav"), OWNER_ONLY) as file:
                self._write_transcript()  # First, so that no audio is ever there without its caller.
                file.write(_wav_header(length := 0))
                file.flush()
                while (piece := self._next_piece()) is not None:
                    header = _wav_header(length := length + len(piece))
                    file.write(piece)
                    file.seek(0)
                    file.write(header)
                    file.seek(HEADER_BYTES + length)
                    if self._changed and time.monotonic() >= self._next_transcript:
                        self._write_transcript()
                if self._changed:
                    self._write_transcript()
        except (OSError, struct.error) as error:
            reason = error.strerror if isinstance(error, OSError) else "a WAV file holds 4 GB at most"
            log.warning("The recording %s ends early: %s. The call goes on.", self._stem, reason)
            self._is_over = True
            with suppress(OSError):
                if (path := self._stem.with_suffix(".wav")).stat().st_size <= HEADER_BYTES:
                    path.unlink()
            return False
        return True

    def _next_piece(self) -> bytes | None:
        try:
            return self._pieces.get(timeout=FLUSH_SECONDS + FRAME_SECONDS)
        except Empty:  # No audio flows, but the transcript may have changed.
            return b""

    def _take_frames(self) -> bytes:
        frames, self._frame_count = self._frames[: self._frame_count], 0
        np.putmask(frames, np.isnan(frames), 0)
        return to_pcm16(frames).tobytes()

    def _write_transcript(self) -> None:
        """It holds all that the call's row needs, in case that never reaches the database."""
        self._changed = False
        told = stored_report(self._final) if self._final else self._header
        fields = {name: value for name, value in told.items() if name not in ("id", "recording", "started", "segments")}
        lines = [b"  %s: %s," % (_encoded(name), _encoded(value)) for name, value in (self._details | fields).items()]
        in_order = sorted(self._segments.copy().values(), key=itemgetter(0))
        segments = b",\n    ".join(line for _, line in in_order if line)
        text = b'{\n%s\n  "segments": [\n    %s\n  ]\n}\n' % (b"\n".join(lines), segments)
        unfinished = self._folder / f"{self.name}{UNFINISHED}"  # Named for its call, so that an erasure finds it.
        try:
            with create(unfinished, OWNER_ONLY) as file:
                file.write(text)
            unfinished.replace(self._stem.with_suffix(".json"))
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise
        self._next_transcript = time.monotonic() + len(text) / TRANSCRIPT_BYTES_A_SECOND


def _wav_header(length: int) -> bytes:
    """For `length` bytes of 16-bit stereo. The wave module takes twice the system calls to keep it up to date."""
    pcm = (16, 1, 2, SAMPLE_RATE, 4 * SAMPLE_RATE, 4, 16)
    return _WAV_HEADER.pack(b"RIFF", HEADER_BYTES - 8 + length, b"WAVEfmt ", *pcm, b"data", length)


def _encoded(value: Any) -> bytes:
    return _JSON.encode(value).encode(errors="replace")


def _count_failure(writing: asyncio.Future[bool]) -> None:
    if not writing.cancelled() and (writing.exception() or not writing.result()):
        observe("failed_recordings")
