import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kame_agent.files.hints import read_hints
from kame_engine.errors import KameError
from tests.support.properties import examples

RECORDS = [{"time": 0.4, "text": "Café\u2028 東京"}, {"time": 3.2, "text": 'He said "yes".'}]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("hints") / "hints.jsonl"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hints(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN.replace("\n", " \n\t\n"),
        CLEAN.replace("0.4", '"0.4"'),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps({**record, "note": 1}, indent=2) for record in reversed(RECORDS)),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content) == {5: RECORDS[0]["text"], 40: RECORDS[1]["text"]}


def test_the_later_of_two_hints_at_a_frame_wins(read):
    assert read('{"time": 0.97, "text": "a"}\n{"time": 0.96, "text": "b"}') == {12: "b"}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("It is Paris.", "not JSON"),
        ('{"time": 1, "text": "cut', "not JSON"),
        ('{"text": "a"}', "needs a time and a text"),
        ("[1]", "needs a time and a text"),
        *(
            (f'{{"time": {time}, "text": "a"}}', "number of seconds")
            for time in ("-1", "NaN", "true", '"1,5"', "1e999")
        ),
        ('{"time": 1, "text": 5}', "must be a string"),
        (json.dumps({"time": 1, "text": "a" * 9_000}), "8192 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named(read, line, reason):
    with pytest.raises(KameError, match=f"hints.jsonl, line 4: .*{reason}"):
        read(f"{CLEAN}\r\n{line}\n")


def test_another_encoding_is_refused_rather_than_misread(read):
    with pytest.raises(KameError, match="Save it as UTF-8"):
        read('{"time": 1, "text": "Café"}'.encode("cp1252"))


@examples(100)
@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=9))
def test_any_damage_gives_hints_or_a_message(read, at, removed, added):
    with suppress(KameError):
        hints = read(CLEAN.encode()[:at] + added + CLEAN.encode()[at + removed :])
        assert all(type(frame) is int and frame >= 0 and type(text) is str for frame, text in hints.items())
