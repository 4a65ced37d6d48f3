"""Writes a model as the file that decode.c maps, with its types; or prints a prompt's tokens."""

import argparse
import json
import re
import sys
import zlib
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from common import command

# isort: split
import numpy as np

from common.arrays import leaves
from common.command import Refusal
from common.text import typed
from common.tokens import Pieces
from kina.files import replacing
from llama import adapters, model
from llama.flags import add_model_flags, open_model

_ALIGNMENT = 64  # of each leaf, as the header's `_bind` lays them out


def dtype_name(dtype: np.dtype) -> str:
    names = {"bool": "Bool", "bfloat16": "BF16"}
    return names.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")


def type_of(tree: Any) -> str:
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{name}: {type_of(child)}" for name, child in tree.items()) + "}"
    return f"tensor<{dtype_name(tree.dtype)}, {list(tree.shape)}>"


def spellings(pieces: Pieces, vocab: int) -> list[bytes]:
    """The bytes of each token, which need not be whole characters."""
    names = [pieces.inner.id_to_token(n) or "" for n in range(vocab)]
    if "ByteLevel" not in json.dumps(json.loads(pieces.inner.to_str())["decoder"]):
        # SentencePiece writes a space as a low bar, and a lone byte as <0x41>.
        spaced = (name.replace("\u2581", " ").encode() for name in names)
        return [re.sub(rb"^<0x(..)>$", lambda m: bytes([int(m[1], 16)]), name) for name in spaced]
    # A byte that would not print is written as one of the characters from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    table, added = dict(enumerate(hidden, 256)), pieces.inner.get_added_tokens_decoder()
    return [
        name.encode() if n in added else name.translate(table).encode("latin-1")
        for n, name in enumerate(names)
    ]


def write(folder: Path, loaded: model.Model, words: list[bytes], stops: set[int], context: int):
    text = {"bytes": np.frombuffer(b"".join(words), np.uint8)}
    text["starts"] = np.cumsum([0, *map(len, words)], dtype=np.int32)
    file = {"weights": loaded.weights, "text": text, "fingerprint": np.zeros((), np.uint32)}
    file["stops"] = np.isin(np.arange(len(words)), list(stops))
    settings = loaded.settings | {"precision": dtype_name(loaded.precision)}
    source = (
        f"type File = {type_of(file)} in\n"
        f"let settings = {{{', '.join(f'{k}: {v}' for k, v in settings.items())}}} in\n"
    )
    file["fingerprint"][...] = zlib.crc32(source.encode())
    source += f"let fingerprint = {file['fingerprint']} in\n"
    source += f"type Cache = {type_of(loaded.cache(context))} in\n"
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "weights.bin") as draft, draft.open("wb") as output:
        for leaf in leaves(file):
            output.write(leaf.reshape(-1).view(np.uint8))
            output.write(bytes(-leaf.nbytes % _ALIGNMENT))
    (folder / "sizes.kina").write_text(f"// Written by export.py.\n{source}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_model_flags(parser)
    add("--out", type=Path, default=Path(__file__).parent, help="default: this script's folder")
    add("--context", type=command.whole(2), default=2048, metavar="TOKENS", help="default: 2048")
    add("--prompt", metavar="TEXT", help="only print the tokens that ask the model this")
    add("--raw", action="store_true", help="with --prompt: use no chat template")
    flags = parser.parse_args()
    folder, sizes, template = open_model(flags.source)
    if flags.prompt is not None:
        messages = [{"role": "user", "content": (text := typed(flags.prompt))}]
        return print(*(template.raw(text) if flags.raw else template.asking(messages)))
    if flags.raw:
        raise Refusal("--raw needs a --prompt")
    loaded = model.load(folder, sizes, flags.bits)
    if flags.adapter:
        adapters.load(flags.adapter, sizes).attach(loaded.weights["layers"])
    words = spellings(template.pieces, sizes.vocab)
    write(flags.out, loaded, words, template.stops, min(flags.context, sizes.context))


if __name__ == "__main__":
    sys.exit(command.run(main))
