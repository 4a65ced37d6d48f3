"""`kina.save_weights`, and other tools' files at the wrong door."""

import json
import zipfile

import numpy as np
import pytest
from kit import f32, run_main, same
from loader_kit import TENSORS
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import kina
from kina.tools.kinac import main

LAYERS = {"h.0.w": f32([1, 2]), "h.1.w": f32([3, 4]), "end": f32([5])}


def test_it_is_the_inverse_of_loading_also_in_place(tmp_path):
    save_file(TENSORS, path := tmp_path / "w.safetensors", {"by": "me"})
    weights = kina.load_weights(path)
    weights["layers"]["mlp"]["_2"]["b"][10] = 0
    del weights["layers"]["w"], weights["grid"]
    kina.save_weights(path, weights, like=tmp_path)
    same(load_file(path), TENSORS | {"layers.10.mlp.2.b": np.int32([0, 0])})
    assert safe_open(path, "np").metadata() == {"by": "me", "format": "pt"}


@pytest.mark.parametrize(
    "convert",
    [
        lambda name, x: x.astype(np.float64),  # makes tuples stacks
        lambda name, x: (
            x.astype(np.float64) if name.startswith("layers.1.") else x
        ),  # and stacks tuples
        lambda name, x: None if name.startswith(("layers.3.", "pairs.0.1")) else x,
    ],
)
def test_a_converted_tree_keeps_its_dtypes(tmp_path, convert):
    save_file(TENSORS, path := tmp_path / "w")
    kina.save_weights(path, kina.load_weights(path, convert=convert), like=TENSORS)
    want = {name: x if (y := convert(name, x)) is None else y for name, x in TENSORS.items()}
    same(load_file(path), want)


def test_shards_become_one_file_that_is_read_in_their_place(tmp_path):
    for name, tensor in LAYERS.items():
        save_file({name: tensor}, tmp_path / name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {name: name for name in LAYERS}}))
    tree = {"h": {"w": f32([[6, 7], [8, 9]]).T}}
    for path in tmp_path, index, tmp_path / "end":
        with pytest.raises(kina.ArgumentError, match=r"model\.safetensors"):
            kina.save_weights(path, tree, tmp_path)
    kina.save_weights(tmp_path / "model.safetensors", tree, tmp_path)
    same(kina.load_weights(tmp_path), tree | {"end": f32([5])})


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_tied_weight_is_new_under_both_names(tmp_path, framework):
    like = {"a": (both := f32([1, 2])), "b": both[:], "other": both.copy()}
    if framework == "torch":
        torch = pytest.importorskip("torch")
        like = {name: torch.nn.Parameter(torch.from_numpy(x)) for name, x in like.items()}
    kina.save_weights(tmp_path / "w", {"a": f32([3, 4])}, like)
    same(load_file(tmp_path / "w"), {"a": f32([3, 4]), "b": f32([3, 4]), "other": both})


@pytest.mark.parametrize(
    ("tree", "like", "fault"),
    [
        ({"h": {"v": f32([1, 2])}}, LAYERS, r"`tree.h\[0\].v` has no name.*`w`"),
        ({"h": {"w": f32([[1, 2]])}}, LAYERS, "`tree.h.w` needs a first axis of 2"),
        ({"end": f32([[5]])}, LAYERS, r"`end` has the shape \[1\].*\[1, 1\]"),
        ({"end": {"scale": f32([5])}}, LAYERS, "`tree.end`"),
        ({"end": 5}, LAYERS, "`tree.end` must be an array"),
        ({"parameters": {"end": f32([5])}}, LAYERS, r'save tree\["parameters"\]'),
        ({"grid": (f32([1, 2]), np.float64([3, 4]))}, TENSORS, "tuple of stacks or a stack of"),
        ({}, LAYERS.items(), "named_parameters"),
        ({}, {"h": LAYERS}, "named_parameters"),
    ],
)
def test_what_does_not_fit_is_named_and_the_file_is_kept(tmp_path, tree, like, fault):
    (path := tmp_path / "w").write_text("old")
    with pytest.raises(kina.ArgumentError, match=fault):
        kina.save_weights(path, tree, like)
    assert path.read_text() == "old"


def zipped(member):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"model/{member}", "")

    return write


@pytest.mark.parametrize(
    ("name", "make", "what", "advice"),
    [
        ("model.ONNX", b"\x08\x07\xff", "ONNX", "kina.torch.convert"),
        ("model.pt", b"\x80\x04", "checkpoint", "kina.torch.convert"),
        ("pytorch_model.bin", zipped("data.pkl"), "checkpoint", "kina.torch.convert"),
        ("exported.pt", zipped("archive_format"), "torch.export", "kina-import"),
        ("model.bin", b"GGUF\3\0\0\0", "GGUF", "original model"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS", "git lfs pull"),
    ],
)
def test_the_wrong_door(tmp_path, capsys, name, make, what, advice):
    path = tmp_path / name
    make(path) if callable(make) else path.write_bytes(make)
    errors = run_main(main, capsys, [path, "--check"], 1)
    assert what in errors and advice in errors
    for given in path, tmp_path:
        with pytest.raises(kina.LoadError, match=f"{name} is .*{what}"):
            kina.load_weights(given)


@pytest.mark.parametrize("door", [kina.compile, kina.jit])
def test_what_is_no_kina_source(tmp_path, door):
    save_file(LAYERS, tmp_path / "w.safetensors")
    (tmp_path / "model.py").write_text("import torch")
    for name, advice in ("w.safetensors", "--like"), ("model.py", "Python source"):
        with pytest.raises(kina.CompileError, match=advice):
            door(tmp_path / name)
    with pytest.raises(kina.ArgumentError, match=r'backend="kina".*kina\.torch\.convert'):
        door(lambda x: x)
