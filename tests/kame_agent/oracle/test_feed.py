from hypothesis import given
from hypothesis import strategies as st

from kame_agent.oracle.feed import HintFeed
from kame_engine.protocol import Hint
from tests.support.properties import examples


@examples(100)
@given(st.lists(st.tuples(st.text(min_size=1, max_size=9), st.integers(0, 2), st.booleans()), min_size=1))
def test_for_any_chunks_delays_and_pauses_the_deltas_add_up_to_the_text(steps):
    feed, text, sent = HintFeed(), "", []
    for chunk, frames, hold in steps:
        feed.offer(Hint("a", text := text + chunk, done=False))
        sent += [feed.take(hold) for _ in range(frames)]
    feed.offer(Hint("a", text))
    *early, last = filter(None, [*sent, feed.take(False)])
    assert "".join(hint.text for hint in (*early, last)) == text
    assert last.done and not last.hold and not any(hint.done for hint in early)
    assert feed.take(False) is None
