import numpy as np
import pytest

from kame_engine.frames import FRAME_SAMPLES
from kame_engine.kernels import triton_kernels
from kame_engine.options import ModelOptions
from kame_engine.runtime.batch import Row
from kame_engine.runtime.load import Blueprint
from kame_engine.runtime.runner import Runner
from kame_engine.runtime.step import Step
from kame_engine.runtime.warmup import Rehearsal
from tests.support import REFERENCE
from tests.support.engine import assert_case, load, noise_frames, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("case", "guidance"), [("kame", 1.0), ("hibiki", 3.0)])
def test_reference_cases_through_graphs_and_kernels(case, guidance):
    speaker = load(REFERENCE / case / "model", device="cuda", dtype="float32", cfg_coef=guidance)
    assert speaker.runner.uses_graphs
    assert speaker.runner.step.kernels == triton_kernels()
    assert_case(speaker, case)


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8", "quantize": "int8", "sink_frames": 2}], ids=str)
def test_graph_replay_equals_eager(options):
    blueprint = Blueprint.draw(ModelOptions("random:small", device="cuda", context=20, **options))
    models = blueprint.build(blueprint.open())
    graphed, eager = Runner(Step(*models, 4)), Runner(Step(*models, 4))
    Rehearsal(graphed).prepare()
    assert graphed.uses_graphs
    assert not eager.uses_graphs

    positions, chance = [0] * 4, np.random.default_rng(0)
    for frame in noise_frames(60):
        slots = chance.permutation(4)[: chance.integers(1, 5)].tolist()
        rows = [Row(slot, positions[slot], 3, int(chance.integers(2**31)), 250, 25, 0.8, 0.7, frame) for slot in slots]
        # The same batch size as the bucket, since that decides the rounding.
        expected = eager.run(rows + [Row()] * (len(rows) == 3))
        for row, actual, wanted in zip(rows, graphed.run(rows), expected, strict=False):
            positions[row.slot] += 1
            if row.position:
                assert np.array_equal(actual[FRAME_SAMPLES:], wanted[FRAME_SAMPLES:])
                assert relative_error(actual[:FRAME_SAMPLES], wanted[:FRAME_SAMPLES]) < 1e-4
