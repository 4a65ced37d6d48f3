"""Reading text, however it was saved."""

import os
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from common import corpus, text
from common.command import Refusal
from common.text import Text
from common.tokens import Characters, Pieces

TEXT = "café, кошка\n\n猫 🐈 قطة\n"


@pytest.fixture(autouse=True, params=[1, 7, 1 << 16])
def piece_size(request, monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", request.param)


def whole(tokens):
    return tokens.rows(0, len(tokens)).tolist()


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
        *(f"\ufeff{TEXT}".encode(name) for name in ["utf-16-be", "utf-32-be", "utf-8-sig"]),
        *(TEXT.replace("\n", end).encode() for end in ["\r\n", "\r", "\r\r\n"]),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=lambda data: data[:8].hex(),
)
def test_every_way_of_saving_gives_the_same_text(data, tmp_path):
    (tmp_path / "t").write_bytes(data)
    assert "".join(Text(tmp_path / "t")) == TEXT


def test_a_named_encoding(tmp_path):
    (tmp_path / "t").write_bytes("café €".encode("cp1252"))
    assert "".join(Text(tmp_path / "t", "cp1252")) == "café €"


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"", None, "is empty$"),
        (b"\xef\xbb\xbf", None, "is empty$"),
        (b" \r\n", None, "is empty, but for white space"),
        (b"a\r\ncaf\xe9 b", None, "cannot decode .* line 2 has the byte 0xe9.*--encoding"),
        ("plain".encode("utf-16-le"), None, "cannot decode .* line 1 has the byte 0x00"),
        ("odd".encode("utf-16")[:-1], None, "cannot decode .* as utf-16"),
        (b"text", "hex", "no text encoding named 'hex'"),
    ],
)
def test_a_bad_file_is_told_apart(data, encoding, message, tmp_path):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(Refusal, match=message):
        Text(tmp_path / "t", encoding)


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode())
    os.close(writer)
    assert "".join(Text(Path(f"/dev/fd/{reader}"))) == TEXT
    os.close(reader)


def test_a_file_may_change_after_it_is_opened(tmp_path):
    (tmp_path / "t").write_text("one " * 9999)
    read = Text(tmp_path / "t")
    (tmp_path / "t").write_text("two " * 9999)
    assert "".join(read) == "one " * 9999


def test_nine_tenths_train():
    characters = Characters(TEXT)
    parts = corpus.split(Text(TEXT * 10), characters, least=(2, 2))
    assert ["".join(characters.stream(whole(part))) for part in parts] == [TEXT * 9, TEXT]
    with pytest.raises(Refusal, match="too short"):
        corpus.split(Text(TEXT * 10), characters, least=(2, len(TEXT) + 1))


def test_pieces_get_the_tokens_of_the_whole_text():
    sample = "it's  a cat.\n\n  Isn't\tit?   \n猫 12 345\n"
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([sample] * 3, show_progress=False)
    pieces = Pieces(Tokenizer.from_str(trained.to_str()))
    training, _ = corpus.split(Text(sample * 10), pieces, least=(2, 2))
    assert whole(training) == trained.encode(sample * 9).ids


def test_no_file_is_left_for_others_to_read(tmp_path, monkeypatch):
    monkeypatch.setenv("KINA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    parts = corpus.split(Text(TEXT), Characters(TEXT), (1, 1))
    assert sum(map(len, parts)) == len(TEXT) and not os.listdir(tmp_path)


@pytest.mark.parametrize("count", [1, 6, 7])
def test_padded_batches_hold_each_target_once(count):
    characters = Characters("abcdefgh")
    _, tokens = corpus.split(Text("abcdefgh"[: count + 1] * 10), characters, (1, 1))
    rows = np.concatenate([tokens.rows(g, 4) for g in corpus.batches(range(0, count, 3), 2)])
    targets = rows[:, 1:]
    assert len(rows) % 2 == 0 and [*targets[targets != corpus.PADDING]] == [*range(1, count + 1)]
