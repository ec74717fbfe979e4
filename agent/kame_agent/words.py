"""What a turn's words say about it."""

import re

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u3040-\u30ff\u3400-\u9fff])\w)+(?:'\w+)?")
_NOISES = re.compile(r"a+h+e*m*|h*m+|u+[hm]+|ugh|erm|cough(s|ing)?")
_TIME = re.compile(
    r"\b(today|tonight|tomorrow|yesterday|now|date|time|clock|late|until"
    r"|(what|what's the|which|this|next|last|current) (day|week|weekend|month|year))\b"
)
_DANGLING = "a an and the but or because my your our their um uh about at for from in is of on to with"

_YES = {
    "de": "ja genau richtig stimmt gerne okay ok",
    "en": "yes yeah yep yup sure correct right okay ok confirm confirmed ahead perfect absolutely exactly",
    "es": "sí vale correcto claro confirmo",
    "fr": "oui d'accord exact exactement parfait ok",
    "it": "sì certo esatto confermo ok",
    "nl": "ja klopt prima graag oké",
    "pl": "tak dobrze potwierdzam",
    "pt": "sim certo claro confirmo",
    "ru": "да верно хорошо подтверждаю",
}
_NO = {
    "de": "nein nicht aber warte moment",
    "en": "no nope not don't isn't but wait wrong cancel stop instead actually change repeat",
    "es": "no pero espera",
    "fr": "non pas mais attendez attends",
    "it": "no non ma aspetta",
    "nl": "nee niet maar wacht",
    "pl": "nie ale czekaj",
    "pt": "não mas espera",
    "ru": "нет не но подожди",
}
CONFIRMING_LANGUAGES = tuple(_YES)

Words = tuple[str, ...]


def words_of(text: str) -> Words:
    """Without the case and punctuation that a recogniser keeps revising. Scripts without spaces go by character."""
    return tuple(_WORD.findall(text.casefold().replace("\u2019", "'")))


def is_noise(text: str) -> bool:
    """Whether this is all a recogniser's spelling of a cough or a hum, or its note on a sound."""
    return all(_NOISES.fullmatch(word) for word in words_of(re.sub(r"\[.*?\]|\(.*?\)|\*.*?\*", "", text)))


def sounds_unfinished(text: str, language: str) -> bool:
    if text.endswith((",", "...", "…", "-")):
        return True
    # Recognisers end nearly everything with a stop, so only a question mark is trusted.
    return (
        language == "en" and not text.endswith("?") and any(word in _DANGLING.split() for word in words_of(text)[-1:])
    )


def speaks_of_time(text: str) -> bool:
    """Whether an answer may need the date or the time. It knows English only."""
    return bool(_TIME.search(" ".join(words_of(text))))


def agrees(text: str, language: str) -> bool:
    """A yes, with no word that takes it back, that is not a question."""
    said = set(words_of(text))
    yes, no = (said.intersection(table[language].split()) for table in (_YES, _NO))
    return bool(yes) and not no and not text.endswith("?")
