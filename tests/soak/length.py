"""`kame run` on an MP3 of three minutes, and on one of thirty."""

import io
import tempfile
import time
import wave
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import psutil

from kame_engine.frames import SAMPLE_RATE
from tests.soak.findings import Finding
from tests.support import SPEECH
from tests.support.audio import read_audio
from tests.support.processes import start_kame

PIECE_SECONDS = 6
SHORT, LONG = 30, 300
"""In pieces."""
SLOWER, MORE_MEGABYTES = 1.3, 10


async def length():
    piece = _mp3(np.resize(read_audio(SPEECH / "01.wav"), PIECE_SECONDS * SAMPLE_RATE))
    (short, small), (long, large) = _run(piece, SHORT), _run(piece, LONG)
    measured = (
        f"{short:.1f} → {long:.1f} s of CPU after start-up ({long / short:.1f} times), "
        f"{small:.0f} → {large:.0f} MB at most"
    )
    passed = long / short <= SLOWER * LONG / SHORT and large <= small + MORE_MEGABYTES
    return [Finding("a file of 3 minutes, then of 30", "`kame run --model echo`", measured, passed)]


def _mp3(audio):
    """Without headers, so that copies can be joined."""
    frame = av.AudioFrame.from_ndarray(audio[None], format="flt", layout="mono")
    frame.sample_rate, file = SAMPLE_RATE, io.BytesIO()
    with av.open(file, "w", "mp3", options={"write_xing": "0", "id3v2_version": "0"}) as container:
        stream = container.add_stream("libmp3lame", 44_100, layout="stereo")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def _run(piece, pieces):
    """The CPU time and the peak memory of the command and its engine, while it writes its result."""
    seconds, megabytes = [], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.mp3").write_bytes(piece * pieces)
        with start_kame(
            "run", "in.mp3", "--model", "echo", "--output", "out.wav", "--lead-in=0", "--tail=0", cwd=folder
        ) as running:
            running.wait_for_log("The engine is ready")
            family = [psutil.Process(running.process.pid), *running.descendants()]
            while running.process.poll() is None:
                with suppress(psutil.Error):
                    if any(Path(folder).glob(".*.part")):
                        megabytes.append(sum(process.memory_info().rss for process in family) / 1e6)
                        seconds.append(sum(sum(process.cpu_times()[:2]) for process in family))
                time.sleep(0.05)
        with wave.open(f"{folder}/out.wav") as result:
            assert result.getnframes() >= pieces * PIECE_SECONDS * SAMPLE_RATE, "Audio was skipped."
    return seconds[-1] - seconds[0], max(megabytes)
