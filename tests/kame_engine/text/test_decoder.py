import io

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from kame_engine.text.decoder import TextDecoder
from kame_engine.text.tokenizer import ByteTokenizer, SentencePieces
from tests.support import REFERENCE
from tests.support.properties import examples

TOKENIZER = SentencePieces(REFERENCE / "kame" / "model" / "tokenizer.model")


@pytest.fixture(scope="module", params=["reference", "keeps spaces", "bytes"])
def tokenizer(request, tmp_path_factory):
    if request.param != "keeps spaces":
        return TOKENIZER if request.param == "reference" else ByteTokenizer()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the capital of  France is   Paris", "a blue and yellow  mix"] * 20),
        model_writer=model,
        vocab_size=300,
        hard_vocab_limit=False,
        pad_id=3,
        minloglevel=2,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    path = tmp_path_factory.mktemp("tokenizer") / "spaces.model"
    path.write_bytes(model.getvalue())
    return SentencePieces(path)


@examples(300)
@given(st.data())
def test_pieces_add_up_to_the_decoding_of_the_whole(tokenizer, data):
    space = tokenizer.encode("a 東")[-4]
    some = st.integers(0, tokenizer.size).map(lambda token: [token]) | st.just([space])
    runs = data.draw(st.lists(some | st.sampled_from(["東", "é", "😀"]).map(lambda text: tokenizer.encode(text)[-3:])))
    tokens = [token for run in runs for token in run]
    decoder = TextDecoder(tokenizer)
    streamed = "".join(map(decoder.push, tokens)) + decoder.flush()
    assert streamed == tokenizer.decode([token for token in tokens if 3 < token < tokenizer.size])


def test_a_character_appears_with_its_last_byte_even_across_padding():
    decoder = TextDecoder(TOKENIZER)
    _, first, second, third = TOKENIZER.encode("東")
    assert [decoder.push(token) for token in (first, 3, second, 0, third)] == ["", "", "", "", "東"]


def test_the_word_mark_never_shows_even_when_spelled_in_bytes():
    decoder = TextDecoder(TOKENIZER)
    assert "".join(decoder.push(4 + byte) for byte in "a▁b".encode()) == "a b"
