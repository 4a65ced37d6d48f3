"""Holds a conversation with a Llama, Mistral or Qwen2 model."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import command
from common.command import Refusal, note
from common.published import Config
from common.text import typed
from common.tokens import show
from llama import adapters, model
from llama.flags import add_model_flags, open_model
from llama.template import Message, Template

_USUAL_CONTEXT = 8192
_NOT_OF_SAMPLING = """_from_model_config bos_token_id cache_implementation output_attentions
    output_hidden_states pad_token_id transformers_version use_cache"""


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, start = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_model_flags(parser)
    add("--prompt", metavar="TEXT", help="answer this and stop; - reads it from standard input")
    start("--system", metavar="TEXT", help="the system message")
    start("--raw", action="store_true", help="continue the text, with no chat template")
    add("--context", type=command.whole(2), metavar="TOKENS", help="default: up to 8192")
    command.add_sampling_flags(parser, tokens=1024)
    add(
        "--top-p",
        type=command.fraction,
        metavar="P",
        help="choose among the likeliest that reach P",
    )
    command.add_device_flag(parser)
    return parser.parse_args()


def choose_sampler(flags: argparse.Namespace, advice: Config) -> model.Sampler:
    """What the flags leave open is as the model's makers advise."""
    sampler = model.Sampler(
        temperature=advice.within("temperature", 0, 1e30, 0.6),
        top_k=max(advice.get("top_k", int, 0), 0),  # Some servers write -1 for all.
        top_p=advice.within("top_p", 0, 1, 0.9),
    )
    if not advice.get("do_sample", bool, True):
        sampler.temperature = 0.0
    if sampler.top_p == 0:  # As in transformers, the likeliest token is always kept.
        sampler.top_p = 1e-9
    for name in vars(sampler):
        if getattr(flags, name) is not None:
            setattr(sampler, name, getattr(flags, name))
    for name in advice.unread(_NOT_OF_SAMPLING):
        note(f"warning: {name} = {advice.values[name]!r} of {advice.where} is not applied")
    return sampler


class Chat:
    def __init__(self, flags: argparse.Namespace, template: Template, context: int, most: int):
        self._flags, self._template, self._context, self._most = flags, template, context, most
        self._messages: list[Message] = []
        if flags.system is not None:
            self._messages.append({"role": "system", "content": typed(flags.system)})

    def tokens(self, text: str) -> list[int]:
        """What the model reads to answer `text`."""
        if self._flags.raw:
            tokens = self._template.raw(text)
        else:
            tokens = self._template.asking([*self._messages, {"role": "user", "content": text}])
        if len(tokens) >= self._context:
            what = "conversation" if len(self._messages) > 1 else "prompt"
            more = f"; --context may be up to {self._most}" * (self._context < self._most)
            raise Refusal(
                f"the {what} has {len(tokens)} tokens, which leaves no room for a reply in the "
                f"context of {self._context}{more}"
            )
        return tokens

    def answer(self, decoder: model.Decoder, text: str) -> None:
        prompt, is_raw, stops = self.tokens(text), self._flags.raw, self._template.stops
        written = islice(decoder.generate(prompt), self._flags.tokens)
        reply = takewhile(lambda token: token not in stops, written)
        print(text * is_raw, end="")
        content = show(self._template.pieces.stream(reply, after=prompt[-8:] * is_raw))
        self._messages += [{"role": "user", "content": text}]
        self._messages += [{"role": "assistant", "content": content}]
        if len(prompt) + decoder.writing.tokens == self._context:
            note(f"The context of {self._context} tokens is full.")
        note(f"[read {decoder.reading}; wrote {decoder.writing}]")


def turns() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        note("Type a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history
    with suppress(EOFError):
        while True:
            if line := input("> " * is_terminal).strip():
                yield line


def main() -> None:
    flags = parse_flags()
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115  # It is None if it was closed.
    sys.stdin.reconfigure(errors="surrogateescape")  # For `typed` to refuse.
    folder, sizes, template = open_model(flags.source)
    context = flags.context or min(sizes.context, _USUAL_CONTEXT)
    if context > sizes.context:
        raise Refusal(f"{flags.source} allows a --context of at most {sizes.context}")
    chat, sampler = (
        Chat(flags, template, context, sizes.context),
        choose_sampler(flags, template.generation),
    )
    prompt = typed(sys.stdin.read() if flags.prompt == "-" else flags.prompt or "")
    chat.tokens(prompt)  # Any fault in it or in the template is reported before the long wait.
    adapter = flags.adapter and adapters.load(flags.adapter, sizes)

    note("Loading the model. The first run with it compiles it.")
    loaded = model.load(folder, sizes, flags.bits)
    if adapter:
        adapter.attach(loaded.weights["layers"])
    decoder = model.Decoder(loaded, context, sampler, flags.placement)
    del loaded  # With --device, this frees the host's copy.
    decoder.build()
    if flags.prompt is not None:
        return chat.answer(decoder, prompt)
    for line in turns():
        try:
            chat.answer(decoder, typed(line))
        except (KeyboardInterrupt, Refusal) as error:
            if not sys.stdin.isatty():
                raise
            note(f"\n{str(error) or 'stopped'}; that message is forgotten")


if __name__ == "__main__":
    sys.exit(command.run(main))
