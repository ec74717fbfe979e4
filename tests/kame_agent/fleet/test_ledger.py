import pytest

from kame_agent.fleet.ledger import STILL_ANSWERING_FRAMES, HintLedger
from kame_engine.protocol import Frame, Hint, HintUsed

TEXT = "It is Paris, in France."


def ledger_after(said, duplex=False):
    ledger = HintLedger(duplex)
    ledger.add(Hint("a", TEXT), frame=5)
    ledger.spoke(Frame(4, None, "The end of an earlier answer."))
    ledger.spoke(Frame(6, None, said))
    return ledger


def moved(ledger, frame):
    ledger.interrupt(frame)
    reports, hints = ledger.resume(frame)
    return reports, [hint.text for hint in hints]


@pytest.mark.parametrize(
    ("said", "rest"), [("", TEXT), (" It is", "Paris, in France."), ("It is Par", "Paris, in France."), (TEXT * 2, "")]
)
def test_a_hint_goes_on_from_the_first_word_not_wholly_said(said, rest):
    ledger = ledger_after(said)
    assert moved(ledger, 7) == ([], [rest])
    assert ledger.used(HintUsed("a", len(rest), True), 20) == [HintUsed("a", len(TEXT), True)]


def test_a_second_move_goes_on_from_the_first():
    ledger = ledger_after("It is")
    moved(ledger, 7)
    ledger.spoke(Frame(9, None, " Paris,"))
    assert moved(ledger, 10) == ([], ["in France."])


def test_text_without_spaces_goes_on_too():
    ledger = HintLedger(duplex=False)
    ledger.add(Hint("a", "東" * 30 + "京" * 5), 0)
    ledger.spoke(Frame(0, None, "東" * 30))
    assert moved(ledger, 1) == ([], ["京" * 5])


def test_a_duplex_model_that_had_read_its_hint_goes_on_only_if_it_was_still_speaking():
    for frame, rest in ((8 + STILL_ANSWERING_FRAMES, ["Paris, in France."]), (9 + STILL_ANSWERING_FRAMES, [])):
        ledger = ledger_after("It is", duplex=True)
        assert ledger.used(HintUsed("a", len(TEXT), True), 8)
        assert moved(ledger, frame) == ([], rest)
        assert ledger.used(HintUsed("a", 17, True), 50) == ledger.close() == []


def test_what_comes_between_engines_is_kept_and_what_it_replaces_is_reported():
    ledger = ledger_after("It is")
    ledger.interrupt(7)
    ledger.add(Hint("b", "No, ", done=False), 8)
    ledger.add(Hint("b", "Rome.", hold=True), 9)
    ledger.add(Hint("c", "Later.", frame=99), 9)
    hints = [Hint("b", "No, Rome.", frame=8, hold=True), Hint("c", "Later.", frame=99)]
    assert ledger.resume(10) == ([HintUsed("a", 6, False)], hints)
    assert ledger.close() == [HintUsed("b", 0, False), HintUsed("c", 0, False)]
