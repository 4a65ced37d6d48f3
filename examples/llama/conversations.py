"""From a JSONL file of conversations to tokens, with a target only where the assistant speaks."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.command import Refusal
from common.text import Text, clean, lines_of
from llama.template import Message, Template

IGNORED = -1

_SHORTEST = 64
_FORM = '{"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}]}'
_ROLES = ["system", "user", "assistant", "tool"]


@dataclass
class Example:
    ids: np.ndarray
    targets: np.ndarray  # the token after each of `ids`, or `IGNORED`

    @property
    def count(self) -> int:
        return int((self.targets != IGNORED).sum())

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Each length needs a build, so lengths are powers of two, and multiples of 512 past it."""
        size = len(self.ids)
        extra = -size % 512 if size > 512 else max(1 << (size - 1).bit_length(), _SHORTEST) - size
        return np.pad(self.ids, (0, extra)), np.pad(
            self.targets, (0, extra), constant_values=IGNORED
        )


def read(text: Text, template: Template, longest: int) -> list[Example]:
    examples = []
    for number, line in enumerate(lines_of(text), 1):
        if not line.strip():
            continue
        try:
            for example in _examples(_messages(line), template):
                if (size := len(example.ids)) > longest:
                    raise Refusal(f"it has {size} tokens, and --context is {longest}")
                examples.append(example)
        except Refusal as error:
            raise Refusal(f"{text.name}, line {number}: {error}") from None
    return examples


def _messages(line: str) -> list[Message]:
    if re.match(r'\s*\[\s*($|\{\s*"messages")', line):
        raise Refusal("it starts a JSON array: write each conversation on a line of its own")
    try:
        record: Any = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        fault = f"{error.msg} at column {error.colno}"
        raise Refusal(f"it is not JSON ({fault}); each line is one whole {_FORM}") from None
    except UnicodeError:
        raise Refusal("it has an escape for half of a character") from None
    messages = record.get("messages") if isinstance(record, dict) else record
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise Refusal(f"it is not of the form {_FORM}")
    if isinstance(record, dict) and record.get("tools"):
        raise Refusal('it has "tools", which is not supported')
    for number, message in enumerate(messages, 1):
        if (role := message.get("role")) not in _ROLES:
            raise Refusal(f'message {number} has the "role" {role!r}, and not one of {_ROLES}')
        if not isinstance(message.get("content"), str):
            raise Refusal(f'message {number} needs a string as its "content"')
        # These would change what is to be learned. Other keys, such as an id, go to the template.
        for name, usual in ("weight", 1), ("tool_calls", []), ("function_call", None):
            if message.get(name) not in (None, usual):
                raise Refusal(f'message {number} has "{name}", which is not supported')
    return [message | {"content": clean(message["content"])} for message in messages]


def _examples(messages: list[Message], template: Template) -> Iterator[Example]:
    """One example, unless the template rewrites earlier turns as a conversation grows."""
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n]
    if not turns:
        raise Refusal("it has no reply from the assistant to learn from")
    text, replies = "", []
    for n in turns:
        prompt, whole = template.render(messages[:n], True), template.render(messages[: n + 1])
        if not whole.startswith(prompt) or whole == prompt:
            raise Refusal("the model's chat template does not show where a reply starts")
        if not prompt.startswith(text):
            yield _example(text, replies, template)
            replies = []
        text, replies = whole, [*replies, (len(prompt), len(whole))]
    yield _example(text, replies, template)


def _example(text: str, replies: list[tuple[int, int]], template: Template) -> Example:
    """`replies` has the first character of each, and the one past its last."""
    encoding = template.pieces.inner.encode(text, add_special_tokens=False)
    ids, (starts, ends) = np.array(encoding.ids, np.int32), np.array(encoding.offsets).T
    is_reply = np.any([(ends > first) & (starts < last) for first, last in replies], 0)
    return Example(ids[:-1], np.where(is_reply, ids, IGNORED)[1:])
