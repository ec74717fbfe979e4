"""Functions that the LLM may call. docs/oracle.md has an example."""

import importlib
import importlib.util
import inspect
import os
import re
import string
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, get_type_hints

from livekit.agents import ToolError, function_tool
from livekit.agents.llm import FunctionTool, RawFunctionTool, find_function_tools, utils

from kame_agent.oracle_config import ToolSource
from kame_agent.words import CONFIRMING_LANGUAGES
from kame_engine.errors import KameError

__all__ = ["ToolError", "confirm", "function_tool", "read_only"]

Tool = FunctionTool[..., Any] | RawFunctionTool[..., Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def read_only(tool: _Function) -> _Function:
    """Mark a tool that changes nothing, so that a draft may call it while the caller is still speaking."""
    inspect.unwrap(tool).kame_read_only = True
    return tool


def confirm(read_back: str) -> Callable[[_Function], _Function]:
    """Run a tool only once the caller has heard `read_back`, with its `{arguments}` filled in, and said yes."""

    def mark(tool: _Function) -> _Function:
        inspect.unwrap(tool).kame_read_back = read_back
        return tool

    return mark


def is_read_only(tool: Tool) -> bool:
    return getattr(inspect.unwrap(tool), "kame_read_only", False)


def read_back_of(tool: Tool) -> str | None:
    return getattr(inspect.unwrap(tool), "kame_read_back", None)


def load_tools(sources: Iterable[ToolSource], language: str = "en") -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for source in sources:
        if isinstance(source, str):
            if not (found := find_function_tools(_import(source))):
                raise KameError(f"--tools {source} has no tools. Decorate its functions with @function_tool.")
        else:
            found = [source if isinstance(source, FunctionTool | RawFunctionTool) else function_tool(source)]
        for tool in found:
            if tools.setdefault(tool.id, tool) is not tool:
                raise KameError(f"Two tools are named {tool.id}. Rename one.")
            _check_signature(tool)
            check_marks(tool, language)
    return tools


def check_marks(tool: Tool, language: str) -> None:
    """Refuse a read-back that could not be spoken or agreed to."""
    if not (read_back := read_back_of(tool)):
        return
    if is_read_only(tool):
        raise KameError(f"The tool {tool.id} is both read-only and to be confirmed. Remove one of the marks.")
    if language.partition("-")[0] not in CONFIRMING_LANGUAGES:
        raise KameError(
            f"The tool {tool.id} needs a yes, which is recognised only in {', '.join(CONFIRMING_LANGUAGES)}."
            " Change --language, or have the instructions ask in place of @confirm."
        )
    if isinstance(tool, RawFunctionTool):
        known = tool.info.raw_schema["parameters"].get("properties", {})
    else:
        known = utils.function_arguments_to_pydantic_model(tool).model_fields
    for _, name, _, _ in string.Formatter().parse(read_back):
        if name is not None and re.split(r"[.\[]", name)[0] not in known:
            raise KameError(
                f"The read-back of {tool.id} has {{{name}}}, which is not one of its arguments. Correct it."
            )


def _check_signature(tool: Tool) -> None:
    if isinstance(tool, FunctionTool):
        hints = get_type_hints(tool)
        if untyped := [name for name in inspect.signature(tool).parameters if name not in hints]:
            raise KameError(f"The tool {tool.id} gives no type for {untyped[0]}. Annotate it, so that the LLM knows.")
        if any(map(utils.is_context_type, hints.values())):
            raise KameError(f"The tool {tool.id} takes a RunContext, which only an AgentSession has. Remove it.")


def _import(name: str) -> ModuleType:
    try:
        if not name.endswith(".py"):
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            return importlib.import_module(name)
        path = Path(name).resolve(strict=True)
        key = f"kame_tools_{re.sub(r'[^A-Za-z0-9]', '_', str(path))}"
        if key not in sys.modules:
            sys.path.append(str(path.parent))
            spec = importlib.util.spec_from_file_location(key, path)
            assert spec and spec.loader
            sys.modules[key] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[key])
        return sys.modules[key]
    except Exception as error:
        raise KameError(
            f"--tools {name} can't be imported ({type(error).__name__}: {error}). Give a module's name or a .py file."
        ) from error
