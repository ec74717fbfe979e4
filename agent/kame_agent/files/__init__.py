"""Recordings in, audio and transcripts out: what `kame run` does."""
