"""Serving a speaker to many calls: the scheduler, its thread and the WebSocket server. No torch here."""
