"""Turns groups of settings into a command's flags, so that each is declared once."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from kame_agent.settings import Settings
from kame_agent.settings.base import Flag, Group

Command = Callable[..., None]


def with_settings(*groups: type[Group]) -> Callable[[Command], Command]:
    """Give a command the groups' flags. It receives them as its first argument, a `Settings`."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[1:]
        flags = [
            parameter
            for group in groups
            for name, field in group.model_fields.items()
            if (parameter := _parameter(name, field, panel=group.__doc__))
        ]

        @wraps(command)
        def run(**arguments: Any) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            command(Settings.load(**{name: value for name, value in given.items() if value is not None}), **arguments)

        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return run

    return decorate


def _parameter(name: str, field: FieldInfo, panel: str | None) -> inspect.Parameter | None:
    names = next((mark.names for mark in field.metadata if isinstance(mark, Flag)), (f"--{name.replace('_', '-')}",))
    if not names:
        return None
    kind: Any = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    # Settings does the checking, so that a flag and its variable get the same message.
    parsed: Any = list[str] if get_origin(kind) is list else kind if kind in (bool, int, float, Path) else str
    shown = str(field.default) if field.default and not field.default_factory else False
    option = typer.Option(*names, help=field.description, metavar=choices, show_default=shown, rich_help_panel=panel)
    annotation: Any = Annotated[parsed | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
