"""The messages between an agent and an engine, and their wire form. docs/protocols.md describes them."""

import json
import math
import struct
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np

from kame_engine.errors import CallError
from kame_engine.frames import FRAME_SAMPLES, Samples

VERSION = 1
CALL_PATH = "/call"
STATUS_PATH = "/status"
WINDOW = 32
"""The most frames that a client may have sent and not yet had answered."""
MAX_HINT_CHARS = 8_192
MAX_MESSAGE_BYTES = 128 * 1024

_HEADER = struct.Struct("<II")
_SAMPLE = np.dtype("<f4")
_FRAME_BYTES = FRAME_SAMPLES * _SAMPLE.itemsize
_Record = TypeVar("_Record")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise CallError("bad_request", message)


@dataclass(frozen=True)
class Sampling:
    """`None` takes the checkpoint's default, or a random seed. A temperature of 0 is greedy; a top-k of 0 is off."""

    temperature: float | None = None
    text_temperature: float | None = None
    top_k: int | None = None
    text_top_k: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for temperature in (self.temperature, self.text_temperature):
            require(temperature is None or 0 <= temperature <= 100, "A temperature must be from 0 to 100.")
        for top_k in (self.top_k, self.text_top_k):
            require(top_k is None or 0 <= top_k < 2**31, "Top-k must be a count of tokens, or 0 for all of them.")
        require(self.seed is None or 0 <= self.seed < 2**63, "A seed must be from 0 to 2**63 - 1.")


@dataclass(frozen=True)
class Capabilities:
    model: str
    kind: str
    """`duplex` for a speech model, `cascade` for the CPU voice, or `echo`."""
    oracle: bool
    """Whether hints have any effect."""
    delay_frames: int = 0
    """How many frames at the start of a call are answered without audio."""


@dataclass(frozen=True)
class Progress:
    """What a loading process is doing; `done` and `total` are bytes, or 0 where unknown."""

    task: str
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Status:
    state: str
    """`loading`, `ready` or `draining`."""
    free: int = 0
    total: int = 0
    overloaded: bool = False
    capabilities: Capabilities | None = None
    progress: Progress | None = None
    step_seconds: float = field(default=0, compare=False)
    """A moving average of the latest steps."""
    version: int = VERSION


@dataclass(frozen=True)
class Open:
    sampling: Sampling = field(default_factory=Sampling)
    live: bool = True
    """False for a recording, whose frames may wait without that counting as overload."""
    version: int = VERSION


@dataclass(frozen=True)
class Ready:
    capabilities: Capabilities
    version: int = VERSION


@dataclass(frozen=True)
class Frame:
    """80 ms of audio. The speaker answers each with one of the same number, which may carry text and may lack audio."""

    number: int
    audio: Samples | None
    text: str = ""


@dataclass(frozen=True)
class Hint:
    """Text for the oracle stream. The same `id` appends and a new one replaces, from `frame` or else at once."""

    id: str
    text: str
    done: bool = True
    frame: int | None = None
    hold: bool = False
    """For a cascade: get it ready but keep silent, or pause, until this `id` comes again without `hold`."""

    def __post_init__(self) -> None:
        require(0 < len(self.id) <= 128, "A hint's id must have 1 to 128 characters.")
        require(len(self.text) <= MAX_HINT_CHARS, f"A hint may have {MAX_HINT_CHARS} characters at most; shorten it.")
        require(self.frame is None or self.frame >= 0, "A hint's frame can't be negative.")


@dataclass(frozen=True)
class HintUsed:
    """Sent once for each hint, when it runs out or is dropped: its first `chars` characters were used."""

    id: str
    chars: int
    complete: bool


@dataclass(frozen=True)
class End:
    """From a client: no more frames. From the speaker: all are answered, and `text` is what it still held back."""

    text: str = ""


@dataclass(frozen=True)
class Error:
    code: str
    message: str


Message = Open | Ready | Frame | Hint | HintUsed | End | Error
_TYPES: dict[str, type[Message]] = {
    "open": Open,
    "ready": Ready,
    "hint": Hint,
    "hint_used": HintUsed,
    "end": End,
    "error": Error,
}
_NAMES = {kind: name for name, kind in _TYPES.items()}


def encode(message: Message) -> str | bytes:
    if not isinstance(message, Frame):
        return json.dumps({"type": _NAMES[type(message)], **asdict(message)})
    text = message.text.encode()
    audio = b"" if message.audio is None else message.audio.astype(_SAMPLE, copy=False).tobytes()
    return _HEADER.pack(message.number, len(text)) + audio + text


def decode(data: str | bytes) -> Message:
    if not isinstance(data, str):
        return _decode_frame(data)
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        record = None
    name = record.get("type") if isinstance(record, dict) else None
    require(isinstance(name, str) and name in _TYPES, f"A text message is JSON with a type of: {', '.join(_TYPES)}.")
    return from_json(_TYPES[str(name)], record)


def _decode_frame(data: bytes) -> Frame:
    require(len(data) >= _HEADER.size, "A frame is too short to hold its header.")
    number, text_bytes = _HEADER.unpack_from(data)
    audio_bytes = len(data) - _HEADER.size - text_bytes
    if audio_bytes not in (0, _FRAME_BYTES):
        raise CallError("bad_request", f"A frame holds {FRAME_SAMPLES} float32 samples.")
    audio = np.frombuffer(data, _SAMPLE, FRAME_SAMPLES, _HEADER.size) if audio_bytes else None
    return Frame(number, audio, data[_HEADER.size + audio_bytes :].decode(errors="replace"))


def from_json(kind: type[_Record], record: Any) -> _Record:
    """Build a message from parsed JSON. Unknown keys are ignored, so that a version can gain optional ones."""
    require(isinstance(record, dict), f"{kind.__name__} must be a JSON object.")
    version = record.get("version", VERSION)
    if version != VERSION:
        raise CallError(
            "version", f"The engine protocol's versions differ ({VERSION} and {version!r:.20}); upgrade the older side."
        )
    types = _field_types(kind)  # type: ignore[arg-type]
    values = {name: _checked(name, types[name], value) for name, value in record.items() if name in types}
    try:
        return kind(**values)
    except TypeError:
        raise CallError("bad_request", f"{kind.__name__} lacks one of: {', '.join(types)}.") from None


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind)}


def _checked(name: str, expected: Any, value: Any) -> Any:
    if isinstance(expected, UnionType):
        return None if value is None else _checked(name, get_args(expected)[0], value)
    if is_dataclass(expected) and isinstance(expected, type):
        return from_json(expected, value)
    if expected is float:
        require(type(value) is int or (type(value) is float and math.isfinite(value)), f"{name} must be a number.")
        return value
    require(type(value) is expected, f"{name} must be of type {expected.__name__}.")
    # JSON can spell half a surrogate pair, which no encoder downstream accepts.
    return value.encode(errors="replace").decode() if expected is str else value
