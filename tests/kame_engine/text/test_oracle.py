import pytest
from hypothesis import given
from hypothesis import strategies as st

from kame_engine.protocol import MAX_HINT_CHARS, Hint, HintUsed
from kame_engine.text.oracle import OracleCursor
from kame_engine.text.tokenizer import SentencePieces
from tests.support import REFERENCE
from tests.support.properties import examples

TOKENIZER = SentencePieces(REFERENCE / "kame" / "model" / "tokenizer.model")
START, PAD = TOKENIZER.size, 3
WORDS = [
    "Shakespeare",
    "wrote",
    "it",
    ".",
    ",",
    "the",
    "capital",
    "東京",
    "Café",
    "e\u0301",
    "42",
    " ",
    " ",
    "  ",
    "\n",
]
texts = st.lists(st.sampled_from(WORDS), max_size=20).map("".join) | st.text(max_size=30)


@pytest.fixture
def cursor():
    return OracleCursor(TOKENIZER, START, PAD)


def feed(cursor, frames, *hints):
    steps = [cursor.advance(hints), *(cursor.advance() for _ in range(frames - 1))]
    return [token for token, _ in steps], [each for _, used in steps for each in used]


@examples(400)
@given(texts, st.data())
def test_any_chunking_and_delay_feeds_the_tokens_of_the_whole_text(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    chunks = [Hint("a", text[start:stop], done=False) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    cursor, fed, together = OracleCursor(TOKENIZER, START, PAD), [], []
    for chunk in chunks:
        together.append(chunk)
        if frames := data.draw(st.integers(0, 12)):
            fed += feed(cursor, frames, *together)[0]
            together = []
    rest, used = feed(cursor, len(TOKENIZER.encode(text)) + 2, *together, Hint("a", ""))

    assert [token for token in fed + rest if token != PAD] == [START, *TOKENIZER.encode(text)]
    assert used == [HintUsed("a", len(text), complete=True)]


def test_a_finished_hint_is_fed_without_gaps(cursor):
    tokens = TOKENIZER.encode("It is Paris.")
    assert feed(cursor, len(tokens) + 3, Hint("a", "It is Paris."))[0] == [START, *tokens, PAD, PAD]


def test_an_unfinished_word_waits_and_whole_ones_do_not(cursor):
    fed, used = feed(cursor, 20, Hint("a", "It is Par", done=False))
    expected = [START, *TOKENIZER.encode("It is")]
    assert fed == expected + [PAD] * (20 - len(expected))
    assert not used


def test_a_new_hint_drops_the_rest_and_says_how_much_was_used(cursor):
    feed(cursor, 1 + len(TOKENIZER.encode("The capital")), Hint("a", "The capital of France is Paris."))
    fed, used = feed(cursor, 2, Hint("b", "Blue and yellow."))
    assert fed == [START, TOKENIZER.encode("Blue")[0]]
    assert used == [HintUsed("a", len("The capital"), complete=False)]


def test_a_hint_that_never_ends_is_cut(cursor):
    feed(cursor, 1, *[Hint("a", "the " * 1000, done=False)] * 5)
    assert feed(cursor, MAX_HINT_CHARS, Hint("a", ""))[1] == [HintUsed("a", MAX_HINT_CHARS, complete=True)]
