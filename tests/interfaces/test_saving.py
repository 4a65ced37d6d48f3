"""`kina.save_tree` and `kina.load_tree`."""

import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from kit import f32, i32, normal, same

import kina


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def test_round_trip(path):
    tree = {
        "w": normal(3, 2).T,
        "layers": ({"0": f32([np.nan, -0.0]), "é": i32(7)}, np.zeros((0, 2), np.uint32), {}),
        "half": np.array([1.5], ml_dtypes.bfloat16),
        "byte": np.array([1.5], ml_dtypes.float8_e4m3fn),
        "mask": np.array([True, False]),
    }
    kina.save_tree(path, tree, {"step": "12"})
    got, metadata = kina.load_tree(path)
    same(got, tree)
    assert metadata == {"step": "12"} and got["w"].flags.writeable
    same(safetensors.numpy.load_file(path)["layers.0.é"], i32(7))


def test_a_lone_array_in_either_byte_order(path):
    kina.save_tree(path, np.array([1, 2], ">i4"))
    same(kina.load_tree(path)[0], i32([1, 2]))


def test_a_file_from_another_writer_is_a_flat_dict(path):
    safetensors.numpy.save_file({"a.b": f32([1])}, path, {"format": "np"})
    got, metadata = kina.load_tree(path)
    same(got, {"a.b": f32([1])})
    assert metadata == {"format": "np"}


def test_any_damaged_byte_and_any_cut_is_noticed(path):
    kina.save_tree(path, {"a": f32([1, 2]), "b": (i32([3]), i32([4]))}, {"step": "12"})
    data = path.read_bytes()
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(kina.LoadError, match=r"tree\.safetensors"):
                kina.load_tree(path)


def test_a_newer_format_is_refused(path):
    safetensors.numpy.save_file({"a": f32([1])}, path, {"kina.format": "2"})
    with pytest.raises(kina.LoadError, match=r"format 2.*upgrade"):
        kina.load_tree(path)


@pytest.mark.parametrize(
    "tree, metadata, message",
    [
        ({"a": 1.5}, None, "`a` must be an array"),
        ({1: f32(1)}, None, "keys"),
        ({"a.b": f32(1), "a": {"b": f32(2)}}, None, "`a.b` is taken"),
        (f32(1), {"step": 3}, "strings"),
        (f32(1), {"kina.tree": ""}, "Kina's"),
        (np.array(["text"]), None, "must hold numbers"),
        (np.array([None]), None, "must hold numbers"),
        (np.zeros(1, "i4,i4"), None, "must hold numbers"),
        (np.zeros(1, np.complex128), None, "cannot save"),
    ],
)
def test_a_failed_save_leaves_the_old_file(path, tree, metadata, message):
    kina.save_tree(path, i32(5))
    with pytest.raises(kina.KinaError, match=message):
        kina.save_tree(path, tree, metadata)
    same(kina.load_tree(path)[0], i32(5))
    assert os.listdir(path.parent) == [path.name]


def test_a_tree_that_holds_itself_is_refused(path):
    (tree := []).append(tree)
    with pytest.raises(kina.ArgumentError, match="holds itself"):
        kina.save_tree(path, tree)


def test_saving_again_keeps_a_private_file_private(tmp_path):
    path = tmp_path / "tree.safetensors"
    path.touch(0o600)
    kina.save_tree(path, np.ones(2))
    assert path.stat().st_mode & 0o777 == 0o600


def test_equal_trees_give_equal_files(path):
    metadata = {key: f"é\n\x7f\\ \u2028 {key}" for key in "abcdefgh"}
    files = set()
    for _ in range(4):
        kina.save_tree(path, {"x": f32([1, 2]), "y": i32(3)}, metadata)
        files.add(path.read_bytes())
    assert len(files) == 1 and kina.load_tree(path)[1] == metadata
