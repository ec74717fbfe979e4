"""What every group of settings shares."""

from dataclasses import dataclass

from pydantic import BaseModel


class Group(BaseModel):
    """Related settings. A field `a_b` is the flag `--a-b` and the variable `KAME_A_B`; its docstring is its help."""

    model_config = {"use_attribute_docstrings": True, "defer_build": True}


@dataclass(frozen=True, init=False)
class Flag:
    """In `Annotated`, the flags of a field whose name doesn't give them. With none, it is a variable only."""

    names: tuple[str, ...]

    def __init__(self, *names: str) -> None:
        object.__setattr__(self, "names", names)
