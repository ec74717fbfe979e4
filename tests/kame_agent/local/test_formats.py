import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from kame_agent.local.template import parse_tool_calls
from kame_agent.local.whisper import log_mel


@pytest.mark.parametrize("seconds", [1.3, 30])
def test_features_are_those_that_whisper_was_trained_on(seconds):
    audio = np.random.default_rng(0).normal(0, 0.1, int(16_000 * seconds)).astype(np.float32)
    extractor = WhisperFeatureExtractor()
    expected = extractor(audio, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(log_mel(audio, 30, extractor.mel_filters.astype(np.float32)), expected, atol=1e-3)


def test_only_whole_tool_calls_are_parsed():
    whole = '<tool_call>\n{"name": "book", "arguments": {"people": 5}}\n</tool_call>'
    text = f"Sure. {whole}<tool_call>[1]</tool_call>{whole[:-15]}"
    assert parse_tool_calls(text) == [{"name": "book", "arguments": '{"people": 5}'}]
