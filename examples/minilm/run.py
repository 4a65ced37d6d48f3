"""Converts a sentence encoder of transformers to Kina, fine-tunes it, and gives it back."""

import argparse
import csv
import io
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import kina
from common import command
from common.command import Refusal, optional, refusing
from common.text import Text

HERE = Path(__file__).parent
BATCH_PAIRS = 16


def load(kind: str, source: str | Path, **options: Any) -> Any:
    auto = getattr(optional("transformers", "torch,gpt2"), kind)
    with refusing(f"cannot load {source}"):
        return auto.from_pretrained(source, **options)


def tokenize(tokenizer: Any, sentences: list[str]) -> dict[str, Any]:
    found = tokenizer(sentences, padding=True, truncation=True, return_tensors="np")
    return {"ids": found["input_ids"], "mask": found["attention_mask"]}


def convert(flags: argparse.Namespace) -> None:
    torch = optional("torch", "torch,gpt2")
    from kina.torch import convert

    model = load("AutoModel", flags.source, dtype="float32")
    longest = model.config.max_position_embeddings
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("length", max=longest)}
    inputs = {name: torch.ones(2, 8, dtype=torch.long) for name in ("input_ids", "attention_mask")}
    exported = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    convert(exported, HERE / "converted")
    print(f"wrote {HERE / 'converted'}")


def tokens(flags: argparse.Namespace) -> None:
    for ids in load("AutoTokenizer", flags.source)(flags.sentences, truncation=True)["input_ids"]:
        print(*ids)


def read_pairs(path: Path) -> list[list[str]]:
    pairs: list[list[str]] = []
    rows = csv.reader(io.StringIO("".join(Text(path))), csv.excel_tab, strict=True)
    with refusing(f"{path} has a field whose quotes are not as a spreadsheet writes them"):
        for row in rows:
            if len(pair := [cell.strip() for cell in row if cell.strip()]) not in (0, 2):
                raise Refusal(f"{path}:{rows.line_num}: expected two sentences and a tab between")
            pairs += [pair] if pair else []
    if len(pairs) < 2:
        raise Refusal(f"{path} needs two or more pairs")
    return pairs


def tune(flags: argparse.Namespace) -> None:
    pairs = read_pairs(flags.pairs)
    if flags.out.exists():
        raise Refusal(f"{flags.out} exists: remove it, or choose another --out")
    tokenizer, original = load("AutoTokenizer", flags.source), load("AutoModel", flags.source)
    weights, _ = kina.load_tree(HERE / "converted/weights.safetensors")
    program, random = kina.jit(HERE / "embed.kina"), np.random.default_rng(0)
    state = program.start(weights)
    for step in range(flags.steps):  # One build serves every count of sentences and every length.
        chosen: list[int] = random.permutation(len(pairs))[:BATCH_PAIRS].tolist()
        batch = tokenize(tokenizer, [sentence for index in chosen for sentence in pairs[index]])
        weights, state, loss = program.step(weights, state, batch, flags.rate)
        print(f"step {step + 1} loss {loss:.4f}", flush=True)

    original.config.save_pretrained(flags.out)
    tokenizer.save_pretrained(flags.out)
    kina.save_weights(flags.out / "model.safetensors", weights["parameters"], original.state_dict())
    kina.save_tree(flags.out / "weights.safetensors", weights)  # for the C program

    tuned, report = load("AutoModel", flags.out, output_loading_info=True, dtype="float32")
    batch = tokenize(tokenizer, [sentence for pair in pairs[:BATCH_PAIRS] for sentence in pair])
    ids, mask = map(optional("torch", "torch,gpt2").from_numpy, batch.values())
    total = (tuned(ids, mask).last_hidden_state * mask[..., None]).sum(1).detach().numpy()
    theirs = total / np.linalg.norm(total, axis=1, keepdims=True)
    difference = np.abs(program.embed.bind(weights)(batch) - theirs).max()
    print(f"transformers loads {flags.out} with {len(report['missing_keys'])} keys missing")
    print(f"its embeddings differ from Kina's by {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "sentence-transformers/all-MiniLM-L6-v2"
    parser.add_argument("--from", dest="source", default=default, help="a hub's name, or a folder")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(run: Any, about: str) -> Any:
        (each := actions.add_parser(run.__name__, help=about)).set_defaults(run=run)
        return each.add_argument

    action(convert, "write the encoder as Kina source and weights")
    action(tokens, "print the tokens of sentences, for the C program")("sentences", nargs="+")
    add = action(tune, "fine-tune on pairs of sentences that belong together")
    add("pairs", type=Path, nargs="?", default=HERE / "pairs.tsv", help="a pair on each line")
    add("--out", type=Path, default=HERE / "tuned", help="a new folder")
    add("--steps", type=command.count, default=10, help="default: 10")
    add("--rate", type=command.positive, default=2e-5, help="of AdamW; default: 2e-5")
    flags = parser.parse_args()
    flags.run(flags)


if __name__ == "__main__":
    sys.exit(command.run(main))
