"""A chat model, through CTranslate2."""

import re
import threading
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import ctranslate2
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from kame_agent.local.cores import Cores
from kame_agent.local.store import read_manifest
from kame_agent.local.template import TOOL_CALL, ChatTemplate, Message, parse_tool_calls

MAX_TOKENS = 200
ENOUGH_CHARS = 100
"""A small model runs on, and says less of worth the longer it does. From this length it ends with its sentence."""
MAX_CHARS = 400
PREFIX_CACHE_BYTES = 192 * 2**20


class ChatModel:
    """Greedy answers. On a CPU the state before the caller's last turn is cached, so a draft reads only that turn."""

    def __init__(self, folder: Path, cores: Cores, **placement: object) -> None:
        self._manifest = read_manifest(folder)
        self._generator = ctranslate2.Generator(str(folder), **placement)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._template = ChatTemplate(self._manifest)
        self._cores = cores
        special = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._cached: set[tuple[str, ...]] = set()
        self._running = 0

    def answer(
        self, messages: list[Message], tools: list[Message], write: Callable[[str], None], abandoned: threading.Event
    ) -> dict[str, Any]:
        """Stream the answer's text to `write`, then return its tool calls and token counts."""
        prefix, rest = self._prompt(messages, tools)
        decoder = DecodeStream(skip_special_tokens=False)
        text, count = "", 0

        def on_token(step: Any) -> bool:
            nonlocal text, count
            count += 1
            if step.token_id in self._manifest["end_ids"]:
                return True
            piece = decoder.step(self._tokenizer, step.token_id) or ""
            if TOOL_CALL not in text + piece:
                if _has_said_enough(text, piece):
                    return True
                write(piece)
            text += piece
            self._cores.give_way()
            return abandoned.is_set()

        with self._cores:
            if not abandoned.is_set():
                self._generate(prefix, rest, MAX_TOKENS, on_token)
        calls = parse_tool_calls(text)
        return {"tool_calls": calls, "prompt_tokens": len(prefix) + len(rest), "completion_tokens": count}

    def prime(self, messages: list[Message], tools: list[Message]) -> None:
        """Read a conversation ahead of the caller's next turn."""
        prefix, rest = self._prompt([*messages, {"role": "user", "content": "Hi"}], tools)
        with self._cores:
            if prefix and tuple(prefix) not in self._cached:
                if not self._has_room(2 * len(prefix)) and not self._running:
                    # Reloading is the only way to empty CTranslate2's cache, and now nobody waits for it.
                    self._generator.unload_model()
                    self._generator.load_model()
                    self._cached.clear()
                if self._has_room(len(prefix)):
                    self._generate(prefix, rest[:1], 1, None)

    def _generate(self, prefix: list[str], rest: list[str], limit: int, on_token: Callable[[Any], bool] | None) -> None:
        if prefix and self._has_room(len(prefix)):
            self._cached.add(tuple(prefix))
        if tuple(prefix) not in self._cached:
            prefix, rest = [], prefix + rest
        self._running += 1
        try:
            self._generator.generate_batch(
                [rest],
                static_prompt=prefix or None,
                include_prompt_in_result=False,
                max_length=limit,
                end_token=self._manifest["end_ids"],
                callback=on_token,
            )
        finally:
            self._running -= 1

    def _has_room(self, tokens: int) -> bool:
        return bool(
            (sum(map(len, self._cached)) + tokens) * self._manifest["cache_bytes_per_token"] < PREFIX_CACHE_BYTES
        )

    def _prompt(self, messages: list[Message], tools: list[Message]) -> tuple[list[str], list[str]]:
        """The prompt's tokens: those to cache, and the rest."""
        messages = [{**each, "content": self._special.sub(" ", each.get("content") or "")} for each in messages]
        whole = self._tokens(messages, tools)
        if self._generator.device != "cpu":
            return [], whole
        last = max(index for index, each in enumerate(messages) if each["role"] == "user")
        others = [self._tokens([*messages[:last], {"role": "user", "content": word}], tools) for word in "AB"]
        shared = sum(1 for _ in takewhile(lambda same: len(set(same)) == 1, zip(whole[:-1], *others, strict=False)))
        return whole[:shared], whole[shared:]

    def _tokens(self, messages: list[Message], tools: list[Message]) -> list[str]:
        ids = self._tokenizer.encode(self._template.render(messages, tools), add_special_tokens=False).ids
        return [self._tokenizer.id_to_token(each) or "" for each in ids]


def _has_said_enough(text: str, coming: str) -> bool:
    sentence_ended = text.endswith((".", "?", "!")) and coming[:1].isspace()
    return len(text) >= MAX_CHARS or (sentence_ended and (len(text) >= ENOUGH_CHARS or coming.startswith("\n")))
