"""How a call can end, besides with the code of an error."""

from enum import StrEnum

from kame_agent.conversation.events import EndedBy
from kame_engine.errors import CallError, ErrorCode


class Outcome(StrEnum):
    """An ending that is nobody's fault. All but hung_up and voicemail travel as the code of a `CallError`."""

    HUNG_UP = "hung_up"
    BUSY = "busy"
    DECLINED = "declined"
    NO_ANSWER = "no_answer"
    VOICEMAIL = "voicemail"
    """A mailbox answered a call that we made."""
    CANCELLED = "cancelled"
    """We gave a call up before it was answered."""
    TRANSFER_FAILED = "transfer_failed"
    """Nobody took a transfer, and the caller did not come back from it."""
    ABANDONED = "abandoned"
    """The caller's connection dropped, and they did not resume the call in time."""


_NOBODYS_FAULT = frozenset(Outcome)
SIP_OUTCOMES = {
    **dict.fromkeys((486, 600), Outcome.BUSY),
    **dict.fromkeys((408, 480, 487), Outcome.NO_ANSWER),
    **dict.fromkeys((603, 607, 608), Outcome.DECLINED),
}
_UNANSWERED = {Outcome.BUSY: "is busy", Outcome.NO_ANSWER: "did not answer", Outcome.DECLINED: "declined the call"}


def unanswered(outcome: Outcome, number: str) -> CallError:
    return CallError(outcome, f"{number} {_UNANSWERED[outcome]}.")


def outcome_of(error: BaseException) -> str:
    if isinstance(error, CallError):
        return error.code
    return Outcome.HUNG_UP if isinstance(error, ConnectionError) else ErrorCode.FAILED


def is_fault(outcome: str) -> bool:
    return outcome not in _NOBODYS_FAULT


def who_ended(outcome: str, who_hung_up: EndedBy) -> EndedBy:
    if is_fault(outcome):
        return "error"
    if outcome in (Outcome.HUNG_UP, Outcome.VOICEMAIL):
        return who_hung_up
    return "operator" if outcome == Outcome.CANCELLED else "caller"
