import pytest

from kame_agent.call import CallOptions
from kame_agent.worker.metadata import with_metadata
from kame_engine.protocol import Sampling

DEFAULTS = CallOptions(Sampling(seed=7), instructions="Be brief.", greeting="Hello.")


def test_metadata_replaces_only_what_it_gives():
    options, outbound_to = with_metadata(DEFAULTS, '{"greeting": "", "temperature": 0.5, "version": 9, "oracle": "x"}')
    assert options == CallOptions(Sampling(0.5, 0.5, seed=7), instructions="Be brief.", greeting="")
    assert outbound_to is None
    options, outbound_to = with_metadata(DEFAULTS, '{"instructions": "Rhyme.", "outbound_to": "+15105550123"}')
    assert (options.instructions, outbound_to) == ("Rhyme.", "+15105550123")


@pytest.mark.parametrize("metadata", ["", " ", "{}", '{"greeting": null}'])
def test_no_metadata_is_no_fault(metadata, caplog):
    assert with_metadata(DEFAULTS, metadata) == (DEFAULTS, None) and not caplog.text


@pytest.mark.parametrize("metadata", ["secret", '["secret"]', '{"greeting": ["secret"]}', '{"temperature": -1}'])
def test_bad_metadata_is_ignored_with_a_warning_that_does_not_quote_it(metadata, caplog):
    assert with_metadata(DEFAULTS, metadata) == (DEFAULTS, None)
    assert "Ignoring the dispatch metadata" in caplog.text and "secret" not in caplog.text
