"""Full-size Mimi against both published implementations: seeded, through the file that each saves, and trained."""

import pytest
import torch
from safetensors.torch import save_file

from kame_engine.checkpoint.keys import Keys
from kame_engine.checkpoint.mimi_config import parse_mimi
from kame_engine.checkpoint.seeded import SeededWeights
from kame_engine.checkpoint.stored import kyutai_weights
from kame_engine.checkpoint.tensor_file import TensorFile
from kame_engine.checkpoint.transformers_mimi import is_transformers_mimi, transformers_mimi_weights
from kame_engine.frames import FRAME_SAMPLES
from kame_engine.kernels.native.choice import cpu_kernels
from kame_engine.model.builder import Builder
from kame_engine.model.config import MimiConfig
from kame_engine.model.layout import mimi_layout
from kame_engine.model.mimi import Mimi
from kame_engine.model.rows import Rows
from tests.support import REFERENCE, SPEECH
from tests.support.engine import read_frames, relative_error
from tests.support.mimi import trained_mimi
from tests.support.published import require_package, trained_moshi_mimi

CPU = torch.device("cpu")
AUDIO = torch.from_numpy(read_frames(REFERENCE / "kame" / "input.wav")[8:20])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def seed(model):
    for name, tensor in model.state_dict().items():
        kind = name.replace("layernorm", "x.norm")
        tensor.copy_(torch.ones(1) if name.endswith("initialized") else SeededWeights(CPU).read(kind, tensor.shape))
    return model.eval()


def through_ours(weights, config, frames):
    weights.check(mimi_layout(config, 8).shapes, unused=lambda name: "._codebook." in name)
    mimi = Mimi(config, 8, Builder(weights, CPU, kernels=cpu_kernels()))
    encoder, decoder = mimi.new_encoder_state(2), mimi.new_decoder_state(2)
    steps = [Rows.of([(1, step)], CPU) for step in range(len(frames))]
    codes = torch.cat([mimi.encode(encoder, rows, frame[None], 8) for rows, frame in zip(steps, frames, strict=True)])
    return codes, torch.cat([mimi.decode(decoder, rows, each[None]) for rows, each in zip(steps, codes, strict=True)])


def assert_agrees(ours, theirs):
    (our_codes, our_audio), (codes, audio) = ours, theirs
    assert len(codes.unique()) > 24
    assert torch.equal(our_codes, codes)
    assert relative_error(our_audio, audio) < 1e-4


def through_moshi(mimi, frames, at_once=1):
    """Its first frames may go `at_once`, which is quicker, and the same while they fit in its attention window."""
    pieces = [frames[:at_once], *frames[at_once:]]
    with mimi.streaming(1):
        codes = [mimi.encode(piece.reshape(1, 1, -1)) for piece in pieces]
        return torch.cat(codes, 2)[0].T, torch.cat([mimi.decode(each) for each in codes], 2).view_as(frames)


def through_transformers(mimi, frames):
    codes = mimi.encode(frames.view(1, 1, -1), num_quantizers=8).audio_codes
    return codes[0].T, mimi.decode(codes).audio_values.view_as(frames)


def test_against_the_moshi_package(tmp_path):
    require_package("moshi")
    from moshi.models.loaders import get_mimi

    theirs = seed(get_mimi(None))
    save_file(theirs.state_dict(), tmp_path / "mimi.safetensors")
    weights = kyutai_weights(TensorFile(tmp_path / "mimi.safetensors"))
    assert_agrees(through_ours(weights, MimiConfig(), AUDIO), through_moshi(theirs, AUDIO))


@pytest.mark.parametrize("names", ["as published", "as in memory"])
def test_against_transformers(tmp_path, names):
    require_package("transformers")
    import transformers

    theirs = seed(transformers.MimiModel(transformers.MimiConfig()))
    theirs.config.save_pretrained(tmp_path)
    tensors = theirs.state_dict()
    if names == "as published":
        for nested, flat in [(f"{half}.{half}_seanet.", f"{half}.") for half in ("encoder", "decoder")] + [
            (f"{half}.{part}", part)
            for half in ("encoder", "decoder")
            for part in (f"{half}_transformer.", "downsample.", "upsample.")
        ]:
            tensors = {name.replace(nested, flat): tensor for name, tensor in tensors.items()}
        assert {"encoder.layers.0.conv.weight", "downsample.conv.weight"} <= tensors.keys()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")

    file, config = TensorFile(tmp_path / "model.safetensors"), parse_mimi(Keys.read(tmp_path / "config.json"))
    assert is_transformers_mimi(file)
    assert config == MimiConfig()
    ours = through_ours(transformers_mimi_weights(file, config), config, AUDIO)
    assert_agrees(ours, through_transformers(theirs, AUDIO))


def test_trained_weights_on_speech():
    require_package("moshi")
    require_package("transformers")
    import transformers

    from tests.support.audio import read_audio

    config = MimiConfig()
    questions = [torch.from_numpy(read_audio(path)) for path in sorted(SPEECH.glob("*.wav"))]
    speech = torch.cat(questions).view(-1, FRAME_SAMPLES)
    ours = through_ours(transformers_mimi_weights(TensorFile(trained_mimi()), config), config, speech)
    # Past its attention window, transformers' pass over a whole file differs from Kyutai's stream.
    window = config.context // config.positions - 1
    theirs = transformers.MimiModel.from_pretrained("kyutai/mimi")
    assert_agrees([each[:window] for each in ours], through_transformers(theirs, speech[:window]))

    assert len(speech) > window + 50
    assert_agrees(ours, through_moshi(trained_moshi_mimi(), speech, window))
