"""What a Call needs to know to make its oracle."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OracleConfig:
    language: str = "en"
