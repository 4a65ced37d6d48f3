"""The commands of the MiniLM example, on a tiny BERT."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from kit import ROOT

torch = pytest.importorskip("torch")
import transformers  # noqa: E402

from minilm import run  # noqa: E402

SENTENCES = ["a b c", "c", "b a d e d c b a"]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """A copy of the example's folder, with a model in it."""
    for name in "Makefile", "embed.kina", "similar.c":
        shutil.copy(ROOT / "examples/minilm" / name, tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path / "bert")
    monkeypatch.setattr(run, "HERE", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return tmp_path


def cosines_in_transformers(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    means = torch.cat([model(**tokenizer(s, return_tensors="pt"))[0].mean(1) for s in SENTENCES])
    return torch.cosine_similarity(means[:1], means[1:]).detach().numpy()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_to_c_and_back_to_transformers(example, call):
    def command(*words):
        status, output, errors = call(run.main, "--from", "bert", *words)
        assert status == 0, errors
        return output

    command("convert")
    subprocess.run(["make"], check=True, capture_output=True)
    (example / "pairs.tsv").write_text("\ufeffa b\tc\r\nd e d\tb a\r\n\r\n", "utf-8", newline="")
    lines = command("tune", "--rate", "1e-2").splitlines()
    assert float(lines[9].split()[-1]) < float(lines[0].split()[-1]) / 2
    assert "with 0 keys missing" in lines[10]
    tokens = command("tokens", *SENTENCES)
    for weights, folder in ("converted", "bert"), ("tuned", "tuned"):
        program = ["./similar", f"{weights}/weights.safetensors"]
        printed = subprocess.check_output(program, input=tokens, text=True).split()
        np.testing.assert_allclose(np.float32(printed), cosines_in_transformers(folder), atol=2e-4)


def test_pairs_are_read_as_a_spreadsheet_saves_them(tmp_path):
    (path := tmp_path / "pairs.tsv").write_text('"a ""b"""\tc\t\n\t\t\nd \t"e\nf"\t\n')
    assert run.read_pairs(path) == [['a "b"', "c"], ["d", "e\nf"]]


@pytest.mark.parametrize(
    "pairs, out, fault",
    [
        ("c\td\na b\n", "new", "pairs.tsv:2: expected two sentences"),
        ('"a" b\tc\nd\te\n', "new", "quotes"),
        ("a\tb\nc\td", "bert", "exists"),
    ],
)
def test_refusals(example, call, pairs, out, fault):
    (example / "pairs.tsv").write_text(pairs)
    status, _, errors = call(run.main, "--from", "bert", "tune", "--out", out)
    assert status == 1 and fault in errors
