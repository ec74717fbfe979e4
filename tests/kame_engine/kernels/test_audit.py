"""The start-up check, on the real step."""

import pytest

from kame_engine.kernels import Kernels, twins
from kame_engine.options import ModelOptions
from kame_engine.runtime.load import Blueprint
from kame_engine.runtime.runner import Runner
from kame_engine.runtime.step import Step
from kame_engine.runtime.warmup import Rehearsal
from tests.support import REFERENCE
from tests.support.engine import assert_case, load


def prepared(kernels, device, **options):
    blueprint = Blueprint.draw(ModelOptions(str(REFERENCE / "kame" / "model"), device=str(device), **options))
    runner = Runner(Step(*blueprint.build(blueprint.checkpoint.open(), kernels), slots=1))
    Rehearsal(runner).prepare()
    return runner


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level("WARNING")


def test_every_real_kernel_passes(fast, device, caplog):
    before = dict(vars(fast))
    prepared(fast, device, quantize="int8", kv_dtype="int8", sink_frames=2)
    assert vars(fast) == before
    assert not caplog.records


def uncompilable(*arguments):
    raise RuntimeError("ptxas failed")


def attend_a_step_late(qkv, ring, window):
    late = [(slot, step + 1) for slot, step in window.host]
    return Kernels().attend(qkv, ring, type(window)(window.slots, window.steps, window.rotation, late))


@pytest.mark.parametrize(
    ("name", "broken", "reason"),
    [
        ("gate", lambda x: twins.gate(x) * 1.1, "differs"),
        ("attend", attend_a_step_late, "differs"),
        ("sample", lambda logits, *rest: logits.argmax(dim=1), "differs"),
        ("add_norm", uncompilable, "ptxas failed"),
    ],
)
def test_a_bad_kernel_gives_way_to_its_twin(name, broken, reason, caplog):
    kernels = Kernels(**{name: broken})
    speaker = load(REFERENCE / "kame" / "model")
    speaker.runner = prepared(kernels, "cpu")

    [warning] = caplog.messages
    assert f"The {name} kernel" in warning
    assert reason in warning
    assert kernels == Kernels()
    assert_case(speaker, "kame")
