"""What kind of reply the agent's last words ask for. It knows English only."""

import re
from typing import Literal

from kame_agent.conversation.words import words_of

Expected = Literal["yes_or_no", "detail", "dictation"]

MAX_ASKED_CHARS = 200
_SENTENCES = re.compile(r"[^.?!]+[.?!]*")
_YES_OR_NO = re.compile(
    r"(?:^|\b(?:so|and|okay|sorry|now|well) )(?:is|are|was|were|do|does|did|have|has|shall|should|will|would|may|can)"
    r" (?:i|we|you|it|that|this|there)\b|\banything else\b|\b(?:right|correct|okay)$"
)
_DETAIL = re.compile(
    r"\b(?:which|when|where|who|how (?:many|much|old|long)|what (?:day|date|time|month|year|size|kind|type|sort))\b"
    r"|\bwhat(?:'s| is| was) (?:the|your)\b(?! (?:\w+ )?(?:problem|matter|issue|trouble|reason|question))| or "
)
_DICTATED = re.compile(r"\b(?:number|code|address|e ?mail|zip|postcode|spell\w*|digits|reference|iban|plate)\b")
_ASKS = re.compile(r"\b(?:what|what's|which|how|tell|give|read|say|spell|have|need|provide|please)\b")
_SPELLING = re.compile(r"(?:(?:\b[A-Za-z]|\d)[\s.,-]+){2}(?:\b[A-Za-z]|\d)[\s.,-]*$")
_TIME_OF_DAY = re.compile(r"(?i)\d\s*[ap][\s.]*m[\s.,]*$")


def last_words(said: str) -> str:
    """The last sentence or two of what the agent has `said`."""
    kept = ""
    for sentence in reversed(_SENTENCES.findall(said)[-2:]):
        if kept and len(sentence + kept) > MAX_ASKED_CHARS:
            break
        kept = sentence + kept
    return kept.strip()[-MAX_ASKED_CHARS:]


def expected_reply(asked: str, language: str) -> Expected | None:
    sentence = next(reversed(_SENTENCES.findall(asked)), "")
    words = " ".join(words_of(sentence))
    if language != "en":
        return None
    if _DICTATED.search(words) and _ASKS.search(words):
        return "dictation"
    words = words.replace("yes or a no", "")
    if _YES_OR_NO.search(words) and " or " not in words:
        return "yes_or_no"
    return "detail" if _DETAIL.search(words) and not sentence.rstrip().endswith((".", "!")) else None


def is_spelling(text: str) -> bool:
    """Whether `text` ends with letters or digits that are said one by one."""
    return bool(_SPELLING.search(text)) and not _TIME_OF_DAY.search(text)
