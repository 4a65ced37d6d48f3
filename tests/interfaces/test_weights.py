"""`kina.load_weights`."""

import json

import ml_dtypes
import numpy as np
import pytest
from kit import command, f32, i32, same
from safetensors.numpy import save_file

import kina

INDEX = "model.safetensors.index.json"


@pytest.fixture
def load(tmp_path):
    def load(tensors, **options):
        save_file(tensors, tmp_path / "w.safetensors")
        return kina.load_weights(tmp_path, **options)

    return load


def test_numbered_siblings(load):
    half = np.array(1, ml_dtypes.bfloat16)
    got = load(
        {f"stack.{i}.inner.{j}": f32([i, j]) for i in range(12) for j in range(2)}
        | {"mixed.0.w": f32([1]), "mixed.1.w": f32([2]), "mixed.2.w": f32([3, 4])}
        | {"gaps.0": half, "gaps.2": i32(2), "named.0": i32(0), "named.end": i32(1)}
        | {"one.0": i32(5), "padded.00": i32(6), "empty": f32([])}
    )
    want = {
        "stack": {"inner": f32([[[i, 0], [i, 1]] for i in range(12)])},
        "mixed": ({"w": f32([1])}, {"w": f32([2])}, {"w": f32([3, 4])}),
        "gaps": {"_0": half, "_2": i32(2)},
        "named": {"_0": i32(0), "end": i32(1)},
        "one": i32([5]),
        "padded": {"_00": i32(6)},
        "empty": f32([]),
    }
    same(got, want)
    assert load({}) == {}


def test_every_field_is_a_name_in_kina(load):
    fields = {"a-b": "a_b_2", "a_b": "a_b", "type": "type_", "1": "_1_2", "_1": "_1", "é": "__"}
    got = load({key: i32(n) for n, key in enumerate(fields)})
    same(got, {field: i32(n) for n, field in enumerate(fields.values())})


def test_convert_replaces_or_drops_each_tensor(load):
    def convert(name, tensor):
        return None if "junk" in name else {"q": i32(tensor), "pair": (tensor.sum(), -tensor)}

    tensors = {f"l.{i}.{leaf}": f32([i, 1]) for i in range(2) for leaf in ("w", "junk")}
    rows = f32([[0, 1], [1, 1]])
    want = {"l": {"w": {"q": i32(rows), "pair": (f32([1, 2]), -rows)}}}
    same(load(tensors | {"junk.0": f32(1)}, convert=convert), want)
    with pytest.raises(kina.ArgumentError, match=r"`convert` gave .* for `l\.0\.\w+`"):
        load(tensors, convert=lambda *_: "text")


def test_shards(tmp_path):
    save_file({"l.1": f32(1), "l.0": f32(9)}, tmp_path / "a.safetensors")
    save_file({"l.0": f32(0), "unlisted": f32(2)}, tmp_path / "b.safetensors")
    with pytest.raises(kina.LoadError, match=r"a\.safetensors, b\.safetensors: name the one"):
        kina.load_weights(tmp_path)
    shard_of = {"l.0": "b.safetensors", "l.1": "a.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": shard_of}), "utf-8-sig")
    for path in tmp_path, tmp_path / INDEX:
        same(kina.load_weights(path), {"l": f32([0, 1]), "unlisted": f32(2)})
    for text, message in [
        ('{"weight_map": {"x": "a.safetensors"}}', "`x` is in a.safetensors, but it is not"),
        ('{"weight_map": {"x": "c.safetensors"}}', "cannot read .*c.safetensors"),
        ('{"weight_map": {"x": 1}}', "needs a `weight_map`"),
        ("[]", "needs a `weight_map`"),
        ("{", "not valid JSON"),
    ]:
        (tmp_path / INDEX).write_text(text)
        with pytest.raises(kina.LoadError, match=message):
            kina.load_weights(tmp_path)


def test_what_is_no_tree_of_weights(load, tmp_path):
    with pytest.raises(kina.LoadError, match=r"no \.safetensors file"):
        kina.load_weights(tmp_path)
    with pytest.raises(kina.LoadError, match=r"both `a` and `a\.b`"):
        load({"a": f32(1), "a.b": f32(1)})
    kina.save_tree(path := tmp_path / "w.safetensors", {"a": f32([1, 2])})
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(kina.LoadError, match="checksum"):
        kina.load_weights(path)


def test_loading_peaks_near_the_size_of_the_result(tmp_path):
    megabyte = np.ones(1 << 18, np.float32)
    save_file({f"l.{i}.{k}": megabyte for i in range(24) for k in "abcd"}, tmp_path / "w")
    script = """if True:
        import kina, safetensors.numpy, ml_dtypes
        load = kina.load_weights
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        before = peak()
        load("w")
        print(peak() - before)"""
    assert 90 < float(command("python", "-c", script, cwd=tmp_path).stdout) < 96 * 1.2
