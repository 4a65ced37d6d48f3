"""What Python may pass to a device function: trees, numbers and DLPack tensors."""

import copy
import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
from kit import f32, i32, normal, same

import kina
from gpu.emulator import Program, emulating
from gpu.small_library import program


@pytest.fixture
def m():
    return program().library


@pytest.fixture
def x(m):
    return normal(2, 3, dtype="f")


def test_a_library_for_the_gpu_may_have_host_exports_with_run_time_sizes():
    source = "let f = fn<?n>(x: tensor<F32, [n], @host>) { x * n } in ones(F32, [2])"
    same(Program(source, tiles=False).library.f(f32([1, 2, 3])), f32([3, 6, 9]))


def test_trees_move_both_ways(m):
    tree = {
        "a": (normal(2, 3).T, np.float32(1), 2.5),
        "b": np.ones((0, 2), bool),
        "c": np.arange(3).astype(ml_dtypes.bfloat16),
        "d": np.arange(3, dtype=">i4"),
    }
    moved = kina.to_device(tree)
    assert repr(moved["a"][0]) == "<kina.DeviceArray tensor<F64, [3, 2], @device>>"
    assert (moved["c"].shape, moved["c"].dtype, moved["a"][2]) == ((3,), ml_dtypes.bfloat16, 2.5)
    assert kina.to_device(moved)["c"] is moved["c"]
    for back in kina.to_host(moved), kina.to_host(copy.deepcopy(moved)):
        same({**back, "a": back["a"][:2]}, {**tree, "a": tree["a"][:2], "d": i32([0, 1, 2])})
    for bad, words in (
        ({"w": np.ones(2, np.int16)}, "`tree.w`.*no such dtype"),
        (("x",), "`tree.0`.*str"),
    ):
        with pytest.raises(kina.ArgumentError, match=words):
            kina.to_device(bad)


def test_a_wrong_argument_names_the_fix(m, x):
    y = kina.to_device(x)
    out = kina.to_device(x)
    for call, words in [
        (
            lambda: m.axpy(2, x, y),
            r"axpy: `x` needs tensor<F32, \[2, 3\], @device>, .*`kina.to_device`",
        ),
        (lambda: m.axpy(2, y, y, out=x), "`out` needs .*`kina.to_device`"),
        (
            lambda: m.axpy(2, y, kina.to_device(x.T)),
            r"`y` .* but got tensor<F32, \[3, 2\], @device>",
        ),
        (lambda: m.axpy(2, y, kina.to_device(x.astype("d"))), "`y` .* but got tensor<F64"),
        (lambda: m.on_host(y), "`x` is on the GPU; move it with `kina.to_host`"),
        (lambda: np.asarray(y), "`kina.to_host`"),
        (lambda: m.pair(y, out=(out, out)), "overlap"),
    ]:
        with pytest.raises(kina.ArgumentError, match=words):
            call()


def test_trees_with_numbers_in_any_container(m, x):
    y, want = kina.to_device(x), {"u": 3 * x, "v": (x, i32(8))}
    for p in {"a": y, "b": (7, y)}, {"b": [kina.to_device(i32(7)), y], "a": y}:
        same(kina.to_host(m.trees(p, 3)), want)
    for p, words in [
        ({"a": y, "c": (7, y)}, "lacks 'b'"),
        ({"a": y, "b": (7, y, y)}, "tuple of 2"),
        ({"a": y, "b": (7.5, y)}, "`p.b.0` needs tensor<I32"),
        ({"a": y, "b": (i32(7), y)}, "`kina.to_device`"),
        ({"a": 1.0, "b": (7, y)}, "`p.a` needs"),
    ]:
        with pytest.raises(kina.ArgumentError, match=words):
            m.trees(p, 3)


def test_a_host_result_may_be_strided(m, x):
    wide, y = np.zeros(6, np.float32), kina.to_device(x)
    m.every_call(x, y, 1, out=(wide[::2], y))
    same(wide[::2], x[1] * f32([1, 2, 3]))


def fields_of(capsule):
    """A DLTensor's data, device, dtype, shape and strides, at the offsets that `dlpack.h` has."""
    name = re.search(r'"(\w+)"', repr(capsule))[1].encode()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    layout = "u8, 2i4, i4, 2u1, u2, u8, u8, u8"
    memory = (ctypes.c_char * 48).from_address(start + (32 if b"versioned" in name else 0))
    names = ["data", "device", "rank", "dtype", "lanes", "shape", "strides", "offset"]
    return np.frombuffer(memory, np.dtype(layout)).view(
        list(zip(names, layout.split(", "), strict=True))
    )


class Foreign:
    """Another library's CUDA tensor, which lies where `array` does but for `changes`."""

    def __init__(self, array, is_old=False, **changes):
        self.array, self.is_old, self.changes, self.streams = array, is_old, changes, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, **options):
        if self.is_old and options:
            raise TypeError("an unexpected keyword")
        self.streams.append(stream)
        capsule = self.array.__dlpack__(**options)
        for name, value in self.changes.items():
            fields_of(capsule)[name] = value
        return capsule


def test_a_tensor_that_cannot_say_that_it_is_writable_is_only_read(m, x):
    old = Foreign(kina.to_device(x), is_old=True)
    same(kina.to_host(m.axpy(2, old, old)), 2 * x + x)
    with pytest.raises(kina.ArgumentError, match=r"`out` cannot be written .* before 1\.0"):
        m.axpy(2, old, old, out=old)


def test_a_result_is_never_written_to_a_copy(m, x):
    class Copying(Foreign):
        def __dlpack__(self, **options):
            assert options["copy"] is False
            return super().__dlpack__(**options | {"copy": True})

    y = kina.to_device(x)
    with pytest.raises(kina.ArgumentError, match="gave a copy"):
        m.axpy(2, y, y, out=Copying(y))


def test_dlpack_copies_to_the_cpu_when_asked(m, x):
    y = kina.to_device(x)
    same(np.from_dlpack(y, device="cpu"), x)
    with pytest.raises(BufferError, match="on the GPU"):
        np.from_dlpack(y, device="cpu", copy=False)


def test_a_foreign_tensor_is_used_in_place_and_told_the_stream(m, x):
    theirs = Foreign(kina.to_device(x))
    assert m.axpy(2, theirs, theirs, out=theirs) is theirs
    assert theirs.streams == [1, 1, 1]  # the legacy default stream
    same(kina.to_host(theirs.array), 2 * x + x)


def test_a_foreign_tensor_may_start_at_an_offset_and_must_be_dense(m, x):
    shape, strides = (np.array(numbers, np.int64) for numbers in ([2, 3], [1, 2]))
    wider = kina.to_device(np.concatenate([x, -x]))
    same(kina.to_host(Foreign(wider, shape=shape.ctypes.data, offset=24)), -x)
    # It is aligned only to its elements, as a parameter and as a result.
    half = Foreign(wider, shape=shape.ctypes.data, offset=24)
    m.axpy(2, half, half, out=half)
    same(kina.to_host(wider), np.concatenate([x, -2 * x - x]))
    for changes, words in [
        ({"strides": strides.ctypes.data}, r"\.contiguous\(\)"),
        ({"device": (2, 1)}, "on GPU 1"),
        ({"dtype": (5, 64)}, "no dtype"),
    ]:
        with pytest.raises(kina.ArgumentError, match=words):
            m.pair(Foreign(kina.to_device(x), **changes))


@pytest.mark.parametrize(
    "dtype, code", [("f", 2), ("e", 2), ("l", 0), ("I", 1), ("?", 6), (ml_dtypes.bfloat16, 4)]
)
def test_a_capsule_describes_the_memory_and_keeps_it(m, dtype, code):
    array = kina.to_device(np.ones((5, 7), dtype))
    capsule, again = array.__dlpack__(max_version=(1, 0), stream=12345), array.__dlpack__()
    assert "dltensor_versioned" in repr(capsule) and array.__dlpack_device__() == (2, 0)
    (fields,) = fields_of(capsule).copy()
    assert (*fields["device"], fields["rank"], *fields["dtype"]) == (
        2,
        0,
        2,
        code,
        8 * array.dtype.itemsize,
    )
    assert (ctypes.c_int64 * 2).from_address(int(fields["shape"]))[:] == [5, 7]
    assert (
        fields["data"]
        == fields_of(again)["data"]
        != fields_of(array.__dlpack__(copy=True)).copy()["data"]
    )

    def address_of_a_new_one():
        new = kina.to_device(np.ones((5, 7), dtype)).__dlpack__()
        return fields_of(new)["data"][0]

    del array, again
    assert address_of_a_new_one() != fields["data"]
    del capsule
    assert address_of_a_new_one() == fields["data"]


def test_bind_keeps_a_copy_on_the_device(m, tmp_path, monkeypatch):
    monkeypatch.setenv("KINA_CACHE_DIR", str(tmp_path))  # the stand-in's builds are for no GPU
    (path := tmp_path / "m.kina").write_text("""let f = fn(p, scale, x) {
      fold(fn(x, w) { x.matmul((w * 2).transpose()) }, x, p) * (scale + 1).to(@device)
    } in""")
    p, scale, x = (f32(np.round(normal(*shape))) for shape in ((2, 3, 3), (2, 3), (2, 3)))
    on_device = kina.to_device(p)
    bound = kina.jit(path).f.bind(on_device, scale)
    del on_device
    with emulating(tiles=False):
        got = bound(kina.to_device(x))
    same(kina.to_host(got), x @ (2 * p[0].T) @ (2 * p[1].T) * (scale + 1))
