"""A model's tokenizer, its chat template and the tokens that end its turn."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from common.command import Refusal, optional
from common.published import CONFIG, Config, read_text
from common.tokens import Pieces

FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]

Message = dict[str, Any]


class Template:
    def __init__(self, folder: Path, vocab: int) -> None:
        self._folder, self.pieces = folder, Pieces.of_model(folder, vocab, "llama")
        self._config = Config.load(folder / "tokenizer_config.json", required=False)
        self.generation = Config.load(folder / "generation_config.json", required=False)
        self._special = {}
        for name in "bos_token", "eos_token", "pad_token", "unk_token":
            if token := self._config.get(name, str | dict):
                self._special[name] = token if isinstance(token, str) else token.get("content")
                if not isinstance(self._special[name], str):
                    raise self._config.refusal(name, 'it needs a string as its "content"')
        self.stops = {self.pieces.inner.token_to_id(self._special.get("eos_token", ""))} - {None}
        for config in self.generation, Config.load(folder / CONFIG):
            ids = config.get("eos_token_id", int | list, [])
            ids = [ids] if isinstance(ids, int) else ids
            if not all(type(token) is int for token in ids):
                raise config.refusal("eos_token_id", "a token's id is a whole number")
            self.stops.update(ids)

    def render(self, messages: Sequence[Message], for_reply: bool = False) -> str:
        """With `for_reply`, the text ends where the model is to start its turn."""
        template = self._compiled
        try:
            return template.render(
                messages=messages, add_generation_prompt=for_reply, **self._special
            )
        except Exception as error:  # A template can raise anything.
            raise Refusal(f"the model's chat template refused the conversation: {error}") from None

    def asking(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that the model's reply is to follow."""
        return self.pieces.encode(self.render(messages, for_reply=True)).tolist()

    def raw(self, text: str) -> list[int]:
        """The tokens of a text to be continued, after the model's start token if it uses one."""
        tokens = self.pieces.encode(text, add_special_tokens=True).tolist()
        start = self.pieces.inner.token_to_id(self._special.get("bos_token", ""))
        return tokens or [self.pieces.start if start is None else start]

    @cached_property
    def _compiled(self) -> Any:
        if (path := self._folder / "chat_template.jinja").exists():
            source = read_text(path)
        elif isinstance(source := self._config.get("chat_template", str | list), list):
            named = (t for t in source if isinstance(t, dict) and t.get("name") == "default")
            source = next(named, {}).get("template")
        if not source or not isinstance(source, str):
            raise Refusal(
                f"{self._folder} has no chat template, so it can only continue --raw text"
            )
        jinja2 = optional("jinja2", "llama")
        # A template comes with the model, so it runs in a sandbox. The options are transformers'.
        environment = optional("jinja2.sandbox", "llama").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False} | how
        )
        functions = {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        try:
            return environment.from_string(source, functions)
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"cannot read the chat template of {self._folder}: {error}") from None


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
