import pytest

from kame_agent.conversation.questions import expected_reply, last_words


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("A table for four. Shall I book it?", "yes_or_no"),
        ("is there anything else i can help you with today", "yes_or_no"),
        ("Sorry, is that a yes or a no?", "yes_or_no"),
        ("Is your number 555 0100?", None),
        ("Would you like tea or coffee?", "detail"),
        ("What day would you like?", "detail"),
        ("And what is the bill amount?", "detail"),
        ("What is the problem?", None),
        ("I will call when it is ready.", None),
        ("What is your booking code?", "dictation"),
        ("Could I have your phone number, please?", "dictation"),
        ("How do you spell that?", "dictation"),
        ("Your code is 4417. How can I help?", None),
    ],
)
def test_a_question_shows_what_kind_of_reply_will_come(asked, expected):
    assert expected_reply(asked, "en") == expected


def test_only_the_last_two_sentences_are_kept():
    assert last_words(" One. Two. Three?") == "Two. Three?" and len(last_words("word " * 99)) <= 200
