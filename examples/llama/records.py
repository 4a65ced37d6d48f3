"""Fine-tuning data in its usual layouts, as the messages that a chat template takes."""

import json
import re
from collections.abc import Iterator
from typing import Any, cast

from common.command import Refusal, refusing
from common.text import Text, clean
from llama.template import Message

_LAYOUTS = 'it is not "messages", ShareGPT, Alpaca, or "prompt" and "completion"'
_ROLES = ["system", "user", "assistant", "tool"]
_ALIASES = {"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"}
# Left over, these would change what is learned. Any other field, such as an id, is only a note.
_REFUSED = """answer audio audios chosen completion context conversations function_call functions
    history image images input instruction kto_tag label loss loss_mask mask output refusal rejected
    response system_prompt train training video videos weight"""
_NOT_SPACE = re.compile(r"\S")


def read(text: Text) -> Iterator[tuple[str, Any]]:
    """Each record of JSON Lines or of an array, after words that say where it is."""
    source, decoder, line, start, end = "".join(text), json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(source, end):
        line, start = line + source.count("\n", start, found.start()), found.start()
        with refusing(f"{text.name}, line {line}: it is not JSON"):
            value, end = decoder.raw_decode(source, start)
            json.dumps(value, ensure_ascii=False).encode()  # An escape may be half a character.
        if _is(value, list) and not any(_is(v, dict) and {"role", "from"} & {*v} for v in value):
            yield from ((f"record {n}", record) for n, record in enumerate(value, 1))
        else:
            yield f"line {line}", value


def conversation(record: Any) -> tuple[list[Message], dict[str, Any]]:
    """The messages, in which a reply of `weight` 0 is only read, and the template's options."""
    fields = _given(record if _is(record, dict) else {"messages": record})
    system = _take(fields, "system", "system_prompt")
    turns = _take(fields, "messages", "conversations", "conversation") or _exchange(fields)
    if not _is(turns, list) or not all(_is(turn, dict) for turn in turns):
        raise Refusal(_LAYOUTS)
    _refuse_left_over(fields, "it")
    messages = [_message(_given(turn), f"message {n}") for n, turn in enumerate(turns, 1)]
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}, 'its "system"'))
    elif system and clean(str(system)) != messages[0]["content"]:
        raise Refusal('it has both a "system" field and another system message')
    with refusing('its "tools", "documents" or "chat_template_kwargs" cannot be read'):
        options = {name: _parsed(fields.get(name)) for name in ("tools", "documents")}
        return messages, _given(options | fields.get("chat_template_kwargs", {}))


def _exchange(fields: dict[str, Any]) -> list[Any]:
    """The turns of a record that has what is asked and the reply in fields of their own."""
    asked = _take(fields, "instruction", "prompt", "question", "input")
    reply = _take(fields, "output", "completion", "response", "answer")
    if _is(asked, str) and (detail := _take(fields, "input", "context")):
        asked = f"{asked}\n\n{detail}"
    if asked is None or reply is None:
        _refuse_left_over(fields, "it")
        raise Refusal(_LAYOUTS)
    with refusing(_LAYOUTS):
        if _is(asked, list):  # Only the completion is learned.
            reply = reply if _is(reply, list) else [{"role": "assistant", "content": reply}]
            return [message | {"weight": 0} for message in cast(list[Message], asked)] + reply
        pairs = [*fields.pop("history", []), (asked, reply)]
        turns = (zip(["user", "assistant"], pair, strict=True) for pair in pairs)
        return [{"role": role, "content": content} for pair in turns for role, content in pair]


def _message(fields: dict[str, Any], subject: str) -> Message:
    role, content = str(_take(fields, "role", "from")), _take(fields, "content", "value")
    with refusing(f'{subject} has "tool_calls" that cannot be read'):
        if role == "function_call":
            role, content, fields["tool_calls"] = "assistant", "", [_parsed(content)]
        if calls := _parsed(fields.get("tool_calls")):
            content, fields["tool_calls"] = content or "", [*map(_call, calls)]
    if (role := _ALIASES.get(role, role)) not in _ROLES:
        raise Refusal(f'{subject} has the "role" {role!r}, and not one of {_ROLES}')
    if _is(content, list):
        with refusing(f'{subject} has a part of its "content", such as an image, with no text'):
            parts: Any = content
            content = "".join(part if _is(part, str) else part["text"] for part in parts)
    if not _is(content, str):
        raise Refusal(f'{subject} needs a string as its "content"')
    weight = fields.pop("weight") if fields.get("weight") in (0, 1) else 1
    _refuse_left_over(fields, subject)
    return {"role": role, "content": clean(content), "weight": weight} | fields


def _call(call: Any) -> dict[str, Any]:
    """Templates want the arguments as an object, and OpenAI's files have them as a string."""
    call = call if "function" in call else {"type": "function", "function": call}
    arguments = _parsed(call["function"].get("arguments") or {})
    return call | {"function": call["function"] | {"arguments": arguments}}


def _is(value: object, kind: type) -> bool:
    return type(value) is kind


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """A table's export fills the fields that a row lacks with nulls or empty lists."""
    return {name: value for name, value in fields.items() if value not in (None, [])}


def _take(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _parsed(value: Any) -> Any:
    return json.loads(value or "null") if _is(value, str) else value


def _refuse_left_over(fields: dict[str, Any], subject: str) -> None:
    for name in _REFUSED.split():
        if fields.get(name, "") != "":
            raise Refusal(f'{subject} has "{name}", which is not supported there')
