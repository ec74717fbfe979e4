"""Wild input in some calls of a `kame engine`, beside a seeded call that must not notice."""

import asyncio

import numpy as np

from kame_engine.client import EngineClient
from kame_engine.protocol import Frame, Hint, Sampling
from tests.soak.findings import Finding
from tests.support.engine import noise_frames
from tests.support.processes import start_engine

FRAMES = noise_frames(100)
WILD = {"NaN": np.nan, "infinite": np.inf, "clipped": 1e30}


async def isolation():
    with start_engine("--model", "random:tiny", "--max-calls", 1 + len(WILD)) as engine:
        client = EngineClient(engine.url)
        text, audio = await _converse(client, FRAMES)
        neighbours = [_converse(client, np.sign(FRAMES) * np.float32(value)) for value in WILD.values()]
        (same_text, same_audio), *others = await asyncio.gather(_converse(client, FRAMES), *neighbours)
    # The batch's size changes the rounding; one other token would change all the audio after it.
    difference = float(np.abs(audio - same_audio).max() / np.abs(audio).max())
    finite = all(np.isfinite(sound).all() for _, sound in others)
    measured = (
        f"over {len(FRAMES)} frames its text is {'the same' if text == same_text else 'changed'}, and its audio "
        f"within {difference:.0e}; the wild calls' own audio is {'finite' if finite else 'not finite'}"
    )
    passed = any(text) and text == same_text and difference < 1e-3 and finite
    return [Finding("NaN, infinite and clipped input", "a seeded call beside them", measured, passed)]


async def _converse(client, frames):
    async with client.open(Sampling(seed=1), live=False) as call:

        async def send():
            await call.hint(Hint("answer", "It is Paris.", frame=5))
            for frame in frames:
                await call.send(frame)
            await call.end()

        sending = asyncio.create_task(send())
        replies = [reply async for reply in call.replies() if isinstance(reply, Frame)]
        await sending
    return [reply.text for reply in replies], np.stack([reply.audio for reply in replies if reply.audio is not None])
