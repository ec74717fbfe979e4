import pytest

from kame_agent.words import agrees, is_noise, sounds_unfinished, words_of


@pytest.mark.parametrize(
    ("text", "language", "yes"),
    [
        ("Yes, please.", "en", True),
        ("That\u2019s right", "en", True),
        ("Oui, parfait.", "fr", True),
        ("Yes, but at eight.", "en", False),
        ("That isn\u2019t right.", "en", False),
        ("Are you sure?", "en", False),
        ("Five.", "en", False),
    ],
)
def test_only_a_plain_yes_agrees(text, language, yes):
    assert agrees(text, language) == yes


def test_noises_are_not_words():
    assert all(map(is_noise, ("", "...", "Ahem.", "Mm-hmm", "(coughing)", "[MUSIC]")))
    assert not any(map(is_noise, ("No.", "Um, five", "5", "\u306f\u3044")))


def test_a_turn_that_trails_off_sounds_unfinished():
    assert all(sounds_unfinished(text, "en") for text in ("A table for.", "Four...", "Well,"))
    assert not any(sounds_unfinished(text, "en") for text in ("A table for four.", "What is it for?"))


def test_a_script_without_spaces_counts_by_character():
    assert words_of("KAME\u306f\u4e80") == ("kame", "\u306f", "\u4e80")
