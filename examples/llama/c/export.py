"""Writes a model as the file that decode.c maps, with its types; or prints a prompt's tokens."""

import argparse
import sys
import zlib
from pathlib import Path
from typing import Any, cast

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np

from common import command
from common.arrays import leaves
from common.command import Refusal
from common.text import typed
from llama import adapters, model
from llama.flags import add_model_flags, open_model

_ALIGNMENT = 64  # of each leaf, as the header's `_bind` lays them out


def dtype_name(dtype: np.dtype) -> str:
    names = {"bool": "Bool", "bfloat16": "BF16"}
    return names.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")


def type_of(tree: Any) -> str:
    if isinstance(tree, dict):
        fields = cast(dict[str, Any], tree).items()
        return "{" + ", ".join(f"{name}: {type_of(child)}" for name, child in fields) + "}"
    return f"tensor<{dtype_name(tree.dtype)}, {list(tree.shape)}>"


def write(folder: Path, loaded: model.Model, words: list[bytes], stops: set[int], context: int):
    starts = np.cumsum([0, *map(len, words)], dtype=np.int32)
    text = {"bytes": np.frombuffer(b"".join(words), np.uint8), "starts": starts}
    file: dict[str, Any] = {"weights": loaded.weights, "text": text, "fingerprint": np.uint32(0)}
    file["stops"] = np.isin(range(len(words)), list(stops))
    settings = loaded.settings | {"precision": dtype_name(loaded.precision)}
    source = (
        f"type File = {type_of(file)} in\n"
        f"let settings = {{{', '.join(f'{k}: {v}' for k, v in settings.items())}}} in\n"
    )
    file["fingerprint"] = np.uint32(zlib.crc32(source.encode()))
    source += f"let fingerprint = {file['fingerprint']} in\n"
    source += f"type Cache = {type_of(loaded.cache(context))} in\n"
    folder.mkdir(parents=True, exist_ok=True)
    with (draft := folder / ".weights.bin.tmp").open("wb") as output:
        for leaf in leaves(file):
            output.write(leaf.reshape(-1).view(np.uint8))
            output.write(bytes(-leaf.nbytes % _ALIGNMENT))
    draft.replace(folder / "weights.bin")  # A program that has mapped the old file keeps it.
    (folder / "sizes.kina").write_text(f"// Written by export.py.\n{source}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add_model_flags(parser)
    add("--out", type=Path, default=Path(__file__).parent, help="default: this script's folder")
    add("--context", type=command.count, default=2048, metavar="TOKENS", help="default: 2048")
    add("--prompt", metavar="TEXT", help="only print the tokens that ask the model this")
    add("--raw", action="store_true", help="with --prompt: use no chat template")
    flags = parser.parse_args()
    folder, sizes, template = open_model(flags.source, flags.adapter)
    if flags.prompt is not None:
        messages = [{"role": "user", "content": (text := typed(flags.prompt))}]
        return print(*(template.raw(text) if flags.raw else template.asking(messages)))
    if flags.raw:
        raise Refusal("--raw needs a --prompt")
    loaded = model.load(folder, sizes, flags.bits)
    if flags.adapter:
        adapters.load(flags.adapter, sizes).attach(loaded.weights["layers"])
    words = [template.pieces.spelling(token) for token in range(sizes.vocab)]
    stops = template.stops | template.turn_end.tokens
    write(flags.out, loaded, words, stops, min(flags.context, sizes.context))


if __name__ == "__main__":
    sys.exit(command.start(main))
