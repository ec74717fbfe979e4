"""The recogniser and LLM that run on this machine, in one child process for every call of a host."""
