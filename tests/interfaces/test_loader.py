"""`F_P_load` in C, on the types of `kinac --like`."""

import json
import os
import re

import loader_kit
import numpy as np
import pytest
from kit import command, f32, i32, needs, run_main
from loader_kit import TENSORS, C
from safetensors.numpy import save_file

import kina
from kina.runtime.tensor_files import DTYPES
from kina.signature import leaves
from kina.tools.kinac import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    loader_kit.build(folder)
    kina.save_tree(folder / "lone", f32([1, 2, 3]))
    strict = "-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"
    command("cc", *strict, "-I.", C / "load.c", "./libmodel.so", "-o", "load", cwd=folder)
    return folder


def load(folder, *names):
    return command("./load", "plain", *names, cwd=folder).stdout.split("\n")[1:-1]


def parts(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def write(path, header, data):
    text = (header if isinstance(header, str) else json.dumps(header, indent=1)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_every_way_of_saving_gives_what_python_loads(folder):
    weights = kina.load_weights(folder / "plain")
    want = ""
    for path, _ in leaves(kina.load(folder / "libmodel.so").f.parameters["p"], ""):
        leaf = weights
        for key in path.split("."):
            leaf = leaf[int(key) if key.isdigit() else key]
        want += (leaf.tobytes() + bytes(-leaf.nbytes % 64)).hex()
    header, data = parts(folder / "plain")
    header["type"]["more"] = [{"a": [1.5, None]}, "]"]
    flags = header["flags"]["data_offsets"][0]
    write(
        folder / "escaped",
        header | {"__metadata__": None},
        data[:flags] + b"\7" + data[flags + 1 :],
    )
    others = {name: np.zeros(3, dtype) for name, dtype in DTYPES.items()}
    kina.save_tree(folder / "more", weights | {"others": others})
    kina.save_weights(folder / "back", weights, like=folder / "plain")
    assert load(folder, "plain", "tree", "escaped", "more", "back") == [f"0 {want}"] * 5


def test_an_error_names_the_tensor_or_the_damage(folder):
    def changed(**changes):
        tensors = {name: x for name, x in (TENSORS | changes).items() if x is not None}
        return lambda path: save_file(tensors, path)

    def edited(source, old, new):
        return lambda path: path.write_bytes((folder / source).read_bytes().replace(old, new))

    header, data = parts(folder / "plain")
    entry = lambda **fields: lambda p: write(p, header | {"type": header["type"] | fields}, data)  # noqa: E731
    without_a_layer = dict.fromkeys(name for name in TENSORS if name.startswith("layers.4."))
    cases = {
        "no tensor `layers.3.w`, for `p.layers.w`": changed(**{"layers.3.w": None}),
        r"no tensor `layers.4.mlp._0.b`": changed(**without_a_layer),
        "no tensor `flags`": changed(flags=None),
        r"`layers` .* 12 numbered parts.* needs 11": changed(**{"layers.11.w": f32([1])}),
        r"`layers.7.w` .* I32 \[2, 3\], .* F32": changed(**{"layers.7.w": i32([[0] * 3] * 2)}),
        r"`type` .* U8 \[1, 1\], but `p.type_` needs U8 \[1\]": changed(type=np.uint8([[1]])),
        "`type` .* unknown dtype": entry(dtype="F4"),
        "`type` has the wrong length": entry(shape=[2**32, 2**32]),
        "has the wrong offset": entry(data_offsets=[0, 1]),
        "is cut short": lambda path: write(path, header, data[:-1]),
        "bytes after": lambda path: write(path, header, data + b"\0"),
        "`a_b` is there twice": edited("plain", b'"a-b"', b'"a_b"'),
        "header is not valid at byte": lambda p: write(p, '{"a":{"x":' + "[" * 10**6, b""),
        "header's length": lambda path: path.write_bytes(b"GGUF" * 9),
        "too short": lambda path: path.touch(),
        "its checksum": edited("tree", f32([4, -9]).tobytes(), f32([4, 9]).tobytes()),
        "format 2.*upgrade": edited("tree", b'"kina.format":"1"', b'"kina.format":"2"'),
        "not a regular file": os.mkfifo,
        "No such file": lambda path: None,
    }
    for number, make in enumerate(cases.values()):
        make(folder / f"bad{number}")
    lines = load(folder, *(f"bad{number}" for number in range(len(cases))))
    for pattern, line in zip(cases, lines, strict=True):
        assert re.match(f"10 .*{pattern}", line), line


def test_mutated_files_under_sanitizers(folder):
    needs("gcc")
    counts = re.findall(r"\d+", loader_kit.fuzz(folder, seed=0, count=2000))
    assert min(map(int, counts)) > 20


SOURCE = """let half = full(F32, [2], 0.5) in
let layer = fn(x, p) { x * p.w * half } in
let f = fn<T, ?n>(p, x: tensor<T, [n, 2]>) { map(fn(x) { fold(layer, x, p.layers) }, x) } in
let g = fn(p, x: tensor<F32, [2]>) { fold(layer, x, p.layers) } in"""


def test_like_types_only_the_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.kina").write_text(SOURCE)
    save_file({f"layers.{n}.w": f32([2, 4 + n]) for n in (0, 1)}, "w.safetensors")
    np.save("x.npy", f32([[1, 2]]))

    def kinac(words, status=0):
        return run_main(main, capsys, f"m.kina {words}".split(), status)

    run = "--run --interpret --like p=. --input p=w.safetensors"
    assert "[1.0, 5.0]" in kinac(f"{run} --entry g --input x=1")
    assert "[[1.0, 10.0]]" in kinac(f"{run} --export e=f<F32,?> --input x=x.npy")
    kinac("--like p=w.safetensors --emit kina -o m.mlir -MF m.d")
    assert "m.kina w.safetensors" in (tmp_path / "m.d").read_text()
    assert "--like" in kinac("--check --export g", 1)
    assert "`x` without a type" in kinac("--check --export g --like x=.", 1)
    assert "not be overwritten" in kinac("--like p=w.safetensors --emit kina -o w.safetensors", 1)
    assert "NAME=FILE" in kinac("--check --like p", 2)
    for tree, fault in [
        ({"a b": f32(1)}, "no name in Kina"),
        ({"a": (f32(1),)}, "tuple of 1"),
        ({"a": np.int16(1)}, "int16"),
        ({}, "no tensors"),
    ]:
        kina.save_tree("t", tree)
        assert fault in kinac("--check --like p=t", 1)
