"""Calls, their transports and the `kame` command."""
