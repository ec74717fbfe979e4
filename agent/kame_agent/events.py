"""What a Call tells its transport, besides audio."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Role = Literal["agent", "user"]


@dataclass(frozen=True)
class TranscriptUpdate:
    """A segment so far. The agent's `text` only grows, and keeps the space that parts it from the last segment."""

    role: Role
    segment_id: str
    text: str
    final: bool
    start: float
    end: float

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "transcript",
            "role": self.role,
            "text": self.text.lstrip(),
            "final": self.final,
            "segment_id": self.segment_id,
            "time": self.start,
        }


@dataclass(frozen=True)
class StateChange:
    state: Literal["listening", "thinking", "speaking"]

    def to_json(self) -> dict[str, Any]:
        return {"type": "state", **asdict(self)}


Event = TranscriptUpdate | StateChange
