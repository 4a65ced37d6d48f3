"""From conversations to tokens, with a target only where the assistant speaks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from common.command import Refusal
from common.text import Text
from llama import records
from llama.template import Message, Template

IGNORED = -1


class Example(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray  # the token after each of `ids`, or `IGNORED`

    @property
    def learned(self) -> int:
        return int((self.targets != IGNORED).sum())


def read(text: Text, template: Template, longest: int) -> list[Example]:
    examples: list[Example] = []
    for place, record in records.read(text):
        try:
            for example in _examples(template, *records.conversation(record)):
                if (size := len(example.ids)) > longest:
                    raise Refusal(f"it has {size} tokens, and --context is {longest}")
                examples.append(example)
        except Refusal as error:
            raise Refusal(f"{text.name}, {place}: {error}") from None
    if not examples:
        raise Refusal(f"{text.name} has no records")
    return examples


def _examples(template: Template, messages: list[Message], options: Any) -> Iterator[Example]:
    """One example, unless the template rewrites earlier turns as a conversation grows."""
    is_learned = [m.pop("weight") and m["role"] == "assistant" for m in messages]
    if not (turns := [n for n in range(1, len(messages)) if is_learned[n]]):
        raise Refusal("it has no reply from the assistant to learn from")
    text, replies = "", list[tuple[int, int]]()
    for n in turns:
        prompt, reply = template.exchange(messages[: n + 1], options)
        if not prompt.startswith(text):
            yield _example(text, replies, template)
            replies = []
        text = prompt + reply
        replies.append((len(prompt), len(text)))
    yield _example(text, replies, template)


def _example(text: str, replies: list[tuple[int, int]], template: Template) -> Example:
    """`replies` has the first character of each, and the one past its last."""
    encoding = template.pieces.inner.encode(text, add_special_tokens=False)
    ids, (starts, ends) = np.array(encoding.ids, np.int32), np.array(encoding.offsets).T
    is_reply = np.any([(ends > first) & (starts < last) for first, last in replies], 0)
    return Example(ids[:-1], np.where(is_reply, ids, IGNORED)[1:])
