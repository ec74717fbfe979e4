"""A client of Moshi's protocol."""

import asyncio

import aiohttp
import numpy as np
import sphn

from kame_engine.frames import FRAME_SAMPLES, SAMPLE_RATE, silence


class SphnClient:
    """Speaks as Kyutai's Python client does."""

    def __init__(self, socket):
        self.socket = socket
        self.audio = silence(0)
        self.text = ""
        self.error = ""
        self._writer = sphn.OpusStreamWriter(SAMPLE_RATE)
        self._reader = sphn.OpusStreamReader(SAMPLE_RATE)

    @classmethod
    async def connect(cls, site, query=""):
        client = cls(await site.http.ws_connect(f"/api/chat?{query}"))
        assert await client.socket.receive_bytes() == b"\x00"
        return client

    async def say(self, audio):
        for frame in audio.reshape(-1, FRAME_SAMPLES):
            await self.socket.send_bytes(b"\x01" + self._writer.append_pcm(frame))

    async def listen(self, frames=float("inf")):
        """Until that many frames have come in all, or the socket closes."""
        while frames and (message := await self.socket.receive()).type is aiohttp.WSMsgType.BINARY:
            kind, payload = message.data[0], message.data[1:]
            if kind == 1:
                self.audio = np.concatenate([self.audio, self._reader.append_bytes(payload)])
                frames -= 1
            elif kind == 2:
                self.text += payload.decode()
            else:
                assert kind == 5
                self.error = payload.decode()

    async def echo(self, audio):
        await asyncio.gather(self.say(audio), self.listen(len(audio) // FRAME_SAMPLES))
