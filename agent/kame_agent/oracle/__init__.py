"""The recogniser and the LLM that draft hints while the caller speaks."""
