"""Settings of the oracle, and of the CPU voice that can speak for it."""

from typing import Annotated, Literal

from pydantic import Field

from kame_agent.settings.base import Flag, Group


class OracleSettings(Group):
    """Oracle"""

    stt: str | None = None
    """local, local:NAME, openai[:MODEL], google[:MODEL], deepgram[:MODEL] or none. Default: local."""
    stt_base_url: str | None = None
    """An OpenAI-compatible endpoint for --stt openai."""
    llm: str | None = None
    """local, local:NAME, openai[:MODEL], google[:MODEL] or none. Default: openai with OPENAI_API_KEY, else local."""
    llm_base_url: str | None = None
    """An OpenAI-compatible endpoint (vLLM, Ollama, llama.cpp). --llm is then its model's name."""
    llm_api_key: Annotated[str | None, Flag()] = Field(None, repr=False)
    """The key for --llm-base-url."""
    stt_api_key: Annotated[str | None, Flag()] = Field(None, repr=False)
    """The key for --stt-base-url."""
    instructions: str | None = None
    """Who the agent is and what it should do."""
    greeting: str | None = None
    """What the agent says first."""
    language: str = Field("en", pattern=r"^[a-z]{2,3}(-[A-Za-z0-9]{2,8})*$")
    """The caller's language, such as en or de-DE."""
    timezone: str | None = None
    """The zone of the date and time that the LLM is told, such as Europe/Paris. Default: this machine's."""
    tools: list[str] = Field(default_factory=list)
    """A module or .py file whose function tools the LLM may call. Repeat it for several."""
    drafts: Literal["show", "hide"] | None = None
    """Whether callers get the LLM's drafts and tool calls. Default: only on loopback."""
    voice: str | None = None
    """The voice of --model cpu: a Piper voice's name or .onnx file. Default: one for --language."""
