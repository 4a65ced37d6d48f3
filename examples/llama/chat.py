"""Holds a conversation with a Llama, Mistral or Qwen2 model."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import cast

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common import command
from common.command import Refusal, note
from common.published import Config
from common.text import typed
from common.tokens import show
from llama import adapters, model
from llama.flags import add_model_flags, open_model
from llama.template import Message, Template

_USUAL_CONTEXT, _USUAL_TOKENS = 8192, 1024
# Settings of `generation_config.json` that are not applied, by the value that turns them off.
_OFF_AT_0 = """diversity_penalty encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff min_length
    min_new_tokens no_repeat_ngram_size penalty_alpha remove_invalid_values token_healing"""
_OFF_AT_1 = """encoder_repetition_penalty guidance_scale num_beam_groups num_beams
    num_return_sequences typical_p"""
# These change no reply. Some matter only to a search with beams, or to an assistant model.
_HARMLESS = """_* *assistant* *cache* *compile* *_lookbehind attn_implementation bos_token_id
    decoder_start_token_id early_stopping length_penalty low_memory output_* pad_token_id prefill_*
    prompt_lookup_* renormalize_logits return_dict_* transformers_version trust_remote_code"""


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, start = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    share = command.within(float, 0, 1)
    add_model_flags(parser)
    add("--prompt", metavar="TEXT", help="answer this and stop; - reads it from standard input")
    start("--system", metavar="TEXT", help="the system message")
    start("--raw", action="store_true", help="continue the text, with no chat template")
    add("--context", type=command.count, metavar="TOKENS", help="default: up to 8192")
    command.add_sampling_flags(parser)
    add("--top-p", type=share, metavar="P", help="choose among the likeliest that reach P")
    add("--min-p", type=share, metavar="P", help="and that are P times as likely as the first")
    add("--repetition-penalty", type=command.positive, metavar="R", help="above 1 repeats less")
    command.add_device_flag(parser)
    return parser.parse_args()


def follow_advice(flags: argparse.Namespace, advice: Config, most: int) -> None:
    """Fills in the flags that were left open, as the model's makers advise."""
    is_sampled = advice.choice("do_sample", True, False)
    longest = advice.size("max_length", _USUAL_CONTEXT)
    if flags.tokens is not None or advice.get("max_new_tokens"):
        longest = _USUAL_CONTEXT  # As in transformers, a limit on the reply replaces this one.
    advised = {
        "temperature": advice.number("temperature", 0.6, 0) * is_sampled,
        "top_k": 0 if advice.get("top_k", 0) in (0, -1) else advice.size("top_k"),
        "top_p": advice.number("top_p", 0.9, 0, 1),
        "min_p": advice.number("min_p", 0, 0, 1),
        "repetition_penalty": advice.number("repetition_penalty", 1),
        "tokens": advice.size("max_new_tokens", _USUAL_TOKENS),
        "context": min(longest, most, _USUAL_CONTEXT),
    }
    vars(flags).update({name: v for name, v in advised.items() if getattr(flags, name) is None})
    advice.require(**dict.fromkeys(_OFF_AT_0.split(), 0), **dict.fromkeys(_OFF_AT_1.split(), 1))
    advice.refuse_unread(_HARMLESS)
    if flags.context > most:
        raise Refusal(f"{flags.source} allows a --context of at most {most}")


class Chat:
    def __init__(self, flags: argparse.Namespace, template: Template, most: int) -> None:
        self._flags, self._template, self._most = flags, template, most
        is_given = flags.system is not None
        self._system = [{"role": "system", "content": typed(flags.system)}] if is_given else []
        self.history: list[Message] = []

    def require_room(self, text: str) -> None:
        """Refuses a message that would not fit even with no history."""
        tokens, context = self._prompt([], text), self._flags.context
        if len(tokens) >= context:
            more = f"; --context may be up to {self._most}" * (context < self._most)
            raise Refusal(
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in the "
                f"context of {context}{more}"
            )

    def answer(self, decoder: model.Decoder, text: str) -> None:
        template, is_raw = self._template, self._flags.raw
        self.require_room(text)
        stops = template.stops if is_raw else template.stops | template.turn_end.tokens
        decoder.writing, written = model.Rate(), self._generate(decoder, text)
        reply = takewhile(lambda token: token not in stops, islice(written, self._flags.tokens))
        pieces = template.pieces.stream(reply, is_start=not (is_raw and text))
        print(text * is_raw, end="")
        content = show(pieces if is_raw else until(template.turn_end.text, pieces))
        if not is_raw:
            self.history += [{"role": "user", "content": text}]
            self.history += [{"role": "assistant", "content": content}]
        note(f"[read {decoder.reading}; wrote {decoder.writing}]")

    def _prompt(self, history: list[Message], text: str) -> list[int]:
        messages = [*self._system, *history, {"role": "user", "content": text}]
        return self._template.raw(text) if self._flags.raw else self._template.asking(messages)

    def _generate(self, decoder: model.Decoder, text: str) -> Iterator[int]:
        reply, context = list[int](), self._flags.context
        while True:
            if len(prompt := self._prompt(self.history, text) + reply) < context:
                for token in decoder.generate(prompt):
                    reply.append(token)
                    yield token
            if not (before := len(self.history)):
                return note(f"\nThe context of {context} tokens is full.")
            # What stays has to be read again, so a quarter is freed at once.
            del self.history[:2]
            while self.history and len(self._prompt(self.history, text) + reply) > 0.75 * context:
                del self.history[:2]
            note(f"\n[the context is full: dropped its {before - len(self.history)} oldest turns]")


def until(stop: str, pieces: Iterable[str]) -> Iterator[str]:
    """The text before `stop`. What may be the start of it is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if stop and stop in held:
            held = held.partition(stop)[0]
            break
        settled = next(n for n in range(len(held) + 1) if stop.startswith(held[n:]))
        yield held[:settled]
        held = held[settled:]
    yield held


def turns() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        note("Type a message. /clear starts afresh, Ctrl-C stops a reply, and Ctrl-D ends.")
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and a history
    with suppress(EOFError):
        while True:
            if line := input("> " * is_terminal).strip():
                yield line


def main() -> None:
    flags = parse_flags()
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115  # It is None if it was closed.
    cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="surrogateescape")  # `typed` refuses it.
    folder, sizes, template = open_model(flags.source, flags.adapter)
    follow_advice(flags, template.generation, sizes.context)
    chat = Chat(flags, template, sizes.context)
    prompt = typed(sys.stdin.read() if flags.prompt == "-" else flags.prompt or "")
    chat.require_room(prompt)  # A fault in it or in the template is reported before the long wait.
    adapter = flags.adapter and adapters.load(flags.adapter, sizes)

    note("Loading the model. The first run with it compiles it.")
    loaded = model.load(folder, sizes, flags.bits)
    if adapter:
        adapter.attach(loaded.weights["layers"])
    sampler = model.Sampler(*(getattr(flags, name) for name in model.Sampler._fields))
    decoder = model.Decoder(loaded, flags.context, sampler, flags.placement)
    del loaded  # With --device, this frees the host's copy.
    decoder.build()
    if flags.prompt is not None:
        return chat.answer(decoder, prompt)
    for line in turns():
        try:
            if (text := typed(line)) == "/clear":
                chat.history.clear()
                note("[the conversation starts afresh]")
            else:
                chat.answer(decoder, text)
        except (KeyboardInterrupt, Refusal) as error:
            if not sys.stdin.isatty():
                raise
            note(f"\n{str(error) or 'stopped'}; that message is forgotten")


if __name__ == "__main__":
    sys.exit(command.start(main))
