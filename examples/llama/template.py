"""A model's prompts, and where its chat template starts and ends a reply."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from common.command import Refusal, refusing
from common.published import CONFIG, Config
from common.tokens import Pieces

GENERATION = "generation_config.json"
_MARK = "MarkOfKina"  # a content that is easy to find in what a template writes
_REPLY_FIELDS = ["tool_calls", "reasoning_content", "reasoning", "thinking"]

Message = dict[str, Any]


class TurnEnd(NamedTuple):
    tokens: frozenset[int] = frozenset()  # Any of these ends a reply.
    text: str = ""  # So does this, in a template that has no such token.
    excess: str = ""  # what the template writes after the end of the last turn


class Template:
    def __init__(self, tokenizer: Any, folder: Path) -> None:
        self._tokenizer, self.pieces = tokenizer, Pieces(tokenizer.backend_tokenizer)
        self.generation = Config.load(folder / GENERATION, required=False)
        self.stops: set[int] = {tokenizer.eos_token_id} - {None}
        for config in self.generation, Config.load(folder / CONFIG):
            ids = config.get("eos_token_id", [])
            ids = ids if type(ids) in (list, tuple) else [ids]
            if not all(type(token) is int for token in ids):
                raise config.refusal("eos_token_id", "a token's id is a whole number")
            self.stops.update(ids)

    def render(self, messages: Sequence[Message], for_reply: bool = False, **options: Any) -> Any:
        """With `for_reply`, the text ends where the model is to start its turn."""
        if not self._tokenizer.chat_template:
            raise Refusal("the model has no chat template, so it can only continue --raw text")
        options = {"tokenize": False, "add_generation_prompt": for_reply} | options
        with refusing("the model's chat template failed"):
            return self._tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def asking(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that the model's reply is to follow."""
        return self.render(messages, for_reply=True, tokenize=True)

    def raw(self, text: str) -> list[int]:
        """The tokens of a text to be continued, after the model's start token if it uses one."""
        start = self._tokenizer.bos_token_id
        return self._tokenizer.encode(text) or [self.pieces.start if start is None else start]

    @cached_property
    def turn_end(self) -> TurnEnd:
        """Found by what the template writes after a reply: at the end, and before another turn."""
        ask, reply = ({"role": role, "content": _MARK} for role in ("user", "assistant"))
        try:
            prompt, last = self.render([ask], True), self.render([ask, reply]).split(_MARK)[-1]
            *_, between, _ = self.render([ask, reply, ask], True).split(_MARK)
        except (Refusal, ValueError):
            return TurnEnd()
        shared = _shared_start(last, between)
        always_opens_a_reply = shared != last and prompt.endswith(last.removeprefix(shared))
        end = shared if always_opens_a_reply else last
        added = self._tokenizer.added_tokens_decoder.items()
        special = {token.content: n for n, token in added if token.special}
        pattern = re.compile(rf"({'|'.join(map(re.escape, special)) or '(?!)'})\s*")
        if found := pattern.search(end):
            end = end[: found.end()]
        elif always_opens_a_reply:
            end = end[: end.rfind("\n") + 1] or end
        tokens = {special[found[1]] for found in map(pattern.search, [end, between]) if found}
        # Of plain text, the first line that is not blank is enough.
        line = re.match(r"\s*.*\S", pattern.split(end if end.strip() else between)[0])
        return TurnEnd(frozenset(tokens), line[0] if line and not found else "", last[len(end) :])

    def exchange(self, messages: list[Message], options: dict[str, Any]) -> tuple[str, str]:
        """The prompt for the last of `messages`, and the text that the model is to add to it."""
        prompt, whole = self._prompt_and_whole(messages, options)
        for name, changed in _changes(messages, options):
            texts = None
            with suppress(Refusal):  # A template that fails without a part does use it.
                texts = self._prompt_and_whole(*changed)
            if texts == (prompt, whole):
                raise Refusal(f'it has "{name}", which the model\'s chat template leaves out')
        marked = self.render([*messages[:-1], {"role": "assistant", "content": _MARK}], **options)
        head, is_marked, tail = marked.partition(_MARK)
        # A prompt may open a thought, or have a system text that is elsewhere after the reply.
        start = _shared_start(whole, head if prompt[-1:].isspace() else head.rstrip())
        written = whole.removeprefix(prompt if whole.startswith(prompt) else start)
        # Some templates drop the thought that starts a reply, since they are written for history.
        content, kept = messages[-1]["content"].strip(), written.removesuffix(tail).strip()
        if kept != content and content.endswith(kept):
            written = content + tail
        if prompt.startswith(head) and (opened := prompt.removeprefix(head).strip()):
            written = re.sub(rf"^\s*{re.escape(opened)}\s*", "", written)
        if not (written := written.removesuffix(self.turn_end.excess)) or not is_marked:
            raise Refusal("the model's chat template does not show where a reply starts")
        return prompt, written

    def _prompt_and_whole(self, messages: list[Message], options: Any) -> tuple[str, str]:
        return self.render(messages[:-1], True, **options), self.render(messages, **options)


def _changes(messages: list[Message], options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each part that a template may not know, and the conversation with that part changed."""
    for name in filter(options.get, ["tools", "documents"]):
        yield name, (messages, options | {name: None})
    for name in filter(messages[-1].get, _REPLY_FIELDS):
        yield name, ([*messages[:-1], messages[-1] | {name: None}], options)
    for role in {message["role"] for message in messages} & {"system", "tool"}:
        marked = [m | {"content": _MARK} if m["role"] == role else m for m in messages]
        yield role, (marked, options)


def _shared_start(a: str, b: str) -> str:
    return a[: sum(takewhile(bool, map(str.__eq__, a, b)))]
