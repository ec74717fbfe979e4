"""Writing a recording's results, which appear whole or not at all."""

import json
import os
import uuid
import wave
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from kame_agent.events import TranscriptUpdate
from kame_agent.files.plan import Job
from kame_agent.levels import to_pcm16
from kame_engine.errors import KameError
from kame_engine.frames import SAMPLE_RATE, Samples

TRANSCRIPT_VERSION = 1


class Results:
    def __init__(self, audio: wave.Wave_write | None) -> None:
        self._audio = audio
        self._segments: list[TranscriptUpdate] = []

    @classmethod
    @contextmanager
    def open(cls, job: Job) -> Iterator["Results"]:
        """The job's files take their places when the block ends, unless it raises."""
        try:
            with ExitStack() as files:
                transcript = files.enter_context(_replacing(job.transcript)) if job.transcript else None
                results = cls(files.enter_context(_wav(job.output)) if job.output else None)
                yield results
                if transcript:
                    transcript.write(results._transcript())
                    transcript.flush()
        except OSError as error:
            raise KameError(
                f"Can't write the results for {job.recording}: {error.strerror}. Check the space and permissions."
            ) from None

    @property
    def segments(self) -> list[TranscriptUpdate]:
        return sorted(self._segments, key=lambda segment: segment.start)

    def add_audio(self, frame: Samples) -> None:
        if self._audio:
            self._audio.writeframesraw(to_pcm16(frame).tobytes())

    def add_segment(self, segment: TranscriptUpdate) -> None:
        self._segments.append(segment)

    def _transcript(self) -> bytes:
        segments = [
            {"role": each.role, "text": each.text, "start": each.start, "end": each.end} for each in self.segments
        ]
        record = {"version": TRANSCRIPT_VERSION, "segments": segments}
        return json.dumps(record, ensure_ascii=False, indent=2).encode() + b"\n"


@contextmanager
def _wav(path: Path) -> Iterator[wave.Wave_write]:
    with _replacing(path) as file, wave.open(file, "wb") as audio:
        audio.setnchannels(1)
        audio.setsampwidth(2)
        audio.setframerate(SAMPLE_RATE)
        yield audio


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".kame-{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
