"""examples/restaurant.py, but reporting no load: livekit-server sends no call to a worker whose host is busy."""

from restaurant import server

server.load_fnc = lambda: 0.0
