"""Each language's set phrases, and whether a whole turn is made of them."""

import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path

from kame_agent.conversation.words import Words, words_of

_CLAUSE_END = re.compile(r"(?<!\b[ap])(?<!\b[ap]\.m)[,.;:!?\u2014](?!\d)")
MAX_REPLY_WORDS = 24
_TRAILING_OFF = (",", "...", "…", "-", "\u2014")
_OFFER = re.compile(r"(?:(?:shall|should|can|may) (?:i|we)|(?:do you want|would you like) me to) (?!.* or )(.+)")
_HUM = re.compile(r"a+h+e*m*|h*m+|u+[hm]+|ugh|erm|e+u*h+m*|ä+h+m*|э+м*|\u0445м+|cough(s|ing)?")
_SOUND_NOTE = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*")


@dataclass(frozen=True)
class Phrases:
    """One language's table in phrases.toml, which describes the fields."""

    agreement: str = ""
    hesitant_yes: str = ""
    courtesy: str = ""
    opener: str = ""
    hello: str = ""
    closing: str = ""
    farewell: str = ""
    not_noise: str = ""
    request: str = ""
    approval: str = ""
    backchannel: str = ""
    holding: str = ""
    say_again: str = ""
    apology: str = ""
    yes_or_no: str = ""
    correction: str = ""
    take_call: str = ""


_LANGUAGES = {
    language: Phrases(**table)
    for language, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items()
}
CONFIRMING_LANGUAGES = tuple(sorted(language for language, known in _LANGUAGES.items() if known.agreement))


def phrases(language: str) -> Phrases:
    return _LANGUAGES.get(language.partition("-")[0], Phrases())


def agrees(text: str, language: str, question: str = "", is_echo: Callable[[str], bool] = lambda part: False) -> bool:
    """Whether all of `text` is an agreement. After "Shall I book it?" as `question`, "book it" is one too.

    Beside a yes, each clause may have one part that `is_echo` of what was asked.
    """
    if "?" in text or text.rstrip().endswith(_TRAILING_OFF):
        return False
    known = phrases(language)
    yes, courtesies, openers = map(_listed, (known.agreement, known.courtesy, known.opener))
    if offer := _OFFER.fullmatch(" ".join(words_of(question))):
        yes.add(words_of(offer[1]))
    usual = yes | courtesies | openers | _listed(known.farewell) | _listed(known.closing) - _listed("no")
    # A phrase never spans a comma, so "No, problem" is not "no problem".
    clauses = [_around_echo(clause, usual, _listed(known.approval), is_echo) for clause in _CLAUSE_END.split(text)]
    said = [phrase for clause in clauses for phrase in clause or ()]
    if None in clauses or not said or said[-1] in openers:
        return False
    # "Okay, bye" leaves as much as it agrees.
    is_leaving = not _listed(known.farewell).isdisjoint(said)
    return not (yes - _listed(known.hesitant_yes) if is_leaving else yes).isdisjoint(said)


def _around_echo(
    clause: str, usual: set[Words], approvals: set[Words], is_echo: Callable[[str], bool]
) -> list[Words] | None:
    """The known phrases that make up `clause`, with an empty one for an echo among them."""
    if (whole := _split(words_of(clause), usual)) is not None:
        return whole
    parts = clause.split()[:MAX_REPLY_WORDS]
    for start, end in combinations(range(len(parts) + 1), 2) if len(parts) < MAX_REPLY_WORDS else ():
        before = _split(words_of(" ".join(parts[:start])), usual)
        after = _split(words_of(" ".join(parts[end:])), usual | approvals) if before is not None else None
        if before is not None and after is not None and is_echo(" ".join(parts[start:end])):
            return [*before, (), *after]
    return None


def declines(text: str, language: str) -> bool:
    """Whether `text` is only a no, perhaps with thanks, or says that there is nothing more."""
    known = phrases(language)
    noes = _listed(known.closing)
    said = _split(words_of(text), noes | _listed(known.courtesy) | _listed(known.opener)) or ()
    return not noes.isdisjoint(said) and not text.rstrip().endswith(_TRAILING_OFF)


def is_hello(text: str, language: str) -> bool:
    """Whether `text` only greets, or checks that somebody is there."""
    known = phrases(language)
    hellos = _listed(known.hello)
    return not hellos.isdisjoint(_split(words_of(text), hellos | _listed(known.opener)) or ())


def is_farewell(text: str, language: str) -> bool:
    """Whether `text` only says goodbye. A bare "Bye." is not enough, since Whisper makes that of a noise."""
    known, words = phrases(language), words_of(text)
    farewells, others = (
        _listed(known.farewell),
        _listed("|".join((known.closing, known.courtesy, known.opener, known.backchannel))),
    )
    return (
        "?" not in text and set(words) != {"bye"} and not farewells.isdisjoint(_split(words, farewells | others) or ())
    )


def is_parting(text: str, language: str) -> bool:
    """Whether `text`, said over a goodbye or before a transfer, only accepts it."""
    known = phrases(language)
    kinds = (known.farewell, known.closing, known.courtesy, known.opener, known.backchannel, known.agreement)
    return "?" not in text and _split(words_of(text), _listed("|".join(kinds)) - _listed("no")) is not None


def asks_for_something(text: str, language: str, or_anything: bool = False) -> bool:
    """Whether `text` has no farewell in it, and is a question, a request `or_anything` else."""
    known, words = phrases(language), words_of(text)

    def has(entry: str) -> bool:
        return any(words[start : start + len(each)] == each for each in _listed(entry) for start in range(len(words)))

    is_question = text.rstrip().endswith(("?", "\uff1f"))
    return is_question or (not has(known.farewell) and (or_anything or has(known.request)))


def is_backchannel(text: str, language: str) -> bool:
    """Whether `text` could be said only to show that one is listening."""
    known = phrases(language)
    backchannels, openers = _listed(known.backchannel), _listed(known.opener)
    said = _split(words_of(text), backchannels | openers)
    return bool(said and said[-1] in backchannels)


def is_pleasantry(text: str, language: str) -> bool:
    """Whether `text` only thanks, approves or says goodbye."""
    known = phrases(language)
    pleasantries = _listed(known.courtesy) | _listed(known.farewell)
    said = _split(words_of(text), pleasantries | _listed(known.backchannel) | _listed(known.opener))
    return bool(said and said[-1] in pleasantries)


def is_noise(text: str, language: str = "en") -> bool:
    """Whether `text` is only a recogniser's spelling of a cough or a hum, or its note on a sound."""
    real = words_of(phrases(language).not_noise)
    return all(_HUM.fullmatch(word) and word not in real for word in words_of(_SOUND_NOTE.sub("", text)))


def _listed(entry: str) -> set[Words]:
    return set(_parsed(entry))


@cache
def _parsed(entry: str) -> frozenset[Words]:
    return frozenset(filter(None, map(words_of, entry.split("|"))))


def _split(words: Words, known: Collection[Words]) -> list[Words] | None:
    """`words` as a run of known phrases, longest first, or None if any word is left over."""
    ways: dict[int, list[Words]] = {0: []}
    for start in range(len(words)):
        for phrase in known if start in ways else ():
            if words[start : start + len(phrase)] == phrase:
                ways.setdefault(start + len(phrase), [*ways[start], phrase])
    return ways.get(len(words))
