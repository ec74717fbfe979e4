"""What a caller asks of their own call, in a query string, as far as the server allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kame_agent.call import CallOptions
from kame_engine.errors import CallError
from kame_engine.protocol import Sampling, require

MAX_INSTRUCTIONS_CHARS = 4_000

_SAMPLING_PARAMETERS: dict[str, tuple[type, tuple[str, ...]]] = {
    "temperature": (float, ("audio_temperature", "temperature")),
    "text_temperature": (float, ("text_temperature", "temperature")),
    "top_k": (int, ("audio_topk",)),
    "text_top_k": (int, ("text_topk",)),
    "seed": (int, ("seed", "text_seed", "audio_seed")),
}
"""Each field's names in Kyutai's clients, PersonaPlex's and ours. The first that is given counts."""


@dataclass(frozen=True)
class Choices:
    sampling: dict[str, Any] = field(default_factory=dict)
    instructions: str | None = None

    def apply(self, options: CallOptions) -> CallOptions:
        sampling = replace(options.sampling, **self.sampling)
        return replace(options, sampling=sampling, instructions=self.instructions or options.instructions)


def read_choices(query: Mapping[str, str], allowed: str) -> Choices:
    """What isn't allowed or known is ignored, since existing clients send all they have on every call."""
    if allowed == "none":
        return Choices()
    instructions = (query.get("instructions") or query.get("text_prompt")) if allowed == "all" else None
    require(
        len(instructions or "") <= MAX_INSTRUCTIONS_CHARS,
        f"Instructions may have {MAX_INSTRUCTIONS_CHARS} characters at most. Shorten them.",
    )
    return Choices(_read_sampling(query), instructions)


def _read_sampling(query: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for target, (kind, names) in _SAMPLING_PARAMETERS.items():
        if name := next((name for name in names if query.get(name)), None):
            try:
                values[target] = kind(query[name])
            except ValueError:
                raise CallError("bad_request", f"{name} must be a {'whole ' * (kind is int)}number.") from None
    # Those clients' seeds have 64 bits, and -1 asks for a random one.
    if (seed := values.pop("seed", -1)) >= 0:
        values["seed"] = seed % 2**63
    Sampling(**values)
    return values
