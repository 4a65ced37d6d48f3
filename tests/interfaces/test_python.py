"""Calling a library from Python."""

import copy
import gc
import inspect
import os
import pickle
import pydoc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from kit import f32, f64, i32, normal, same

import kina
from kina.runtime.arguments import is_ready
from kina.signature import ARGUMENT_FLAGS, RESULT_FLAGS

SOURCE = """
type M = tensor<F32, [3, 4]> in
type Big = tensor<F32, [256, 256]> in
let add = fn(a: M, b: M) { a + b } in
let pair = fn(a: M, b: M) { (b - a, a * b) } in
let flip = fn(x: tensor<F32, [40, 40]>) { x.transpose() + 1 } in
let tree = fn(p: {w: M, b: (M, tensor<I32, []>)}) {
  let (m, n) = p.b in {sum: p.w + m, n: (n + 1, n)}
} in
let scalars = fn(f: tensor<F32, []>, i: tensor<I32, []>, u: tensor<U32, []>, b: tensor<Bool, []>) {
  (f, i, u, b)
} in
let wide = fn(x: tensor<I64, [2]>) { x + 1 } in
let half = fn(x: tensor<BF16, [3]>) { x + x } in
let empty = fn(x: tensor<F32, [0, 3]>) { (x, sum(x)) } in
let pick = fn(t: M, i: tensor<I32, []>) { gather(t, i) } in
let named = fn(out: M, self: M, lambda: M) { out - self * lambda } in
let square = fn(x: Big) { matmul(x, x) } in
let halve = fn(x: tensor<F32, [1000000]>) { x * 0.5 } in
let spin = fn(x: tensor<F32, []>) { fold(fn(c, i) { sqrt(c + i) }, x, iota(F32, [10000000], 0)) } in
"""


@pytest.fixture(scope="module")
def m():
    return kina.compile_source(SOURCE)


@pytest.fixture
def a():
    return normal(3, 4, dtype="f")


@pytest.fixture
def b():
    return normal(3, 4, dtype="f")


def refused(function, *arguments, saying, **named):
    with pytest.raises(kina.ArgumentError) as caught:
        function(*arguments, **named)
    assert all(word in str(caught.value) for word in saying), caught.value


def test_arguments_go_by_position_or_name(m, a, b):
    for got in m.pair(a, b), m.pair(a, b=b), m["pair"](b=b, a=a):
        same(got, (b - a, a * b))
    same(m.named(a, **{"self": b, "lambda": a}), a - b * a)


def test_wrong_count_or_names(m, a):
    refused(m.add, a, saying=["add", "missing a required argument: 'b'"])
    refused(m.add, a, a, a, saying=["too many", "(a, b)"])
    refused(m.add, a, a=a, saying=["multiple values for argument 'a'"])
    refused(m.add, a, a, c=a, saying=["unexpected keyword argument 'c'"])
    refused(m.named, out=a, saying=["argument: 'out'", "by position"])


def test_wrong_leaf_names_the_parameter_what_it_needs_and_what_it_got(m, a):
    needs = ["`b`", "tensor<F32, [3, 4]>"]
    refused(m.add, a, f64(a), saying=[*needs, "float64", "astype"])
    refused(m.add, a, a.view(np.int32), saying=[*needs, "int32"])
    refused(m.add, a, a.reshape(4, 3), saying=[*needs, "[4, 3]"])
    refused(m.add, a, a[None], saying=[*needs, "[1, 3, 4]"])
    refused(m.add, a, a.tolist(), saying=[*needs, "list"])
    refused(m.add, a, 1.0, saying=[*needs, "Python float"])
    refused(m.add, a, np.ma.masked_less(a, 0), saying=["`b`", "masked"])


def test_trees(m, a, b):
    want = {"sum": a + b, "n": (i32(8), i32(7))}
    same(m.tree({"w": a, "b": (b, 7)}), want)
    same(m.tree({"b": [b, i32(7)], "w": a}), want)
    refused(m.tree, (a, b), saying=["`p` needs a dict", "tuple"])
    refused(m.tree, {"w": a, "c": b}, saying=["lacks 'b'", "has 'c'"])
    refused(m.tree, {"w": a, "b": (b, 7, 7)}, saying=["`p.b`", "tuple of 2", "one of 3"])
    refused(m.tree, {"w": a, "b": (b[0], 7)}, saying=["`p.b.0`", "[4]"])


def test_python_numbers(m):
    want = (f32(0.1), i32(-(2**31)), np.array(2**32 - 1, np.uint32), np.array(True))
    same(m.scalars(0.1, -(2**31), 2**32 - 1, True), want)
    same(m.scalars(*(leaf[()] for leaf in want)), want)
    same(m.scalars(3, 0, 0, False)[0], f32(3))
    same(m.scalars(-np.inf, 0, 0, False)[0], f32(-np.inf))


@pytest.mark.parametrize(
    "name, value",
    [
        ("f", 1e39), ("f", 10**400), ("f", True), ("f", np.float64(1)), ("i", 1.0), ("i", 2**31),
        ("i", np.int64(1)), ("u", -1), ("b", 1),
    ],
    ids=lambda value: str(value)[:8],
)  # fmt: skip
def test_a_number_is_never_converted_silently(m, name, value):
    refused(m.scalars, **{"f": 0, "i": 0, "u": 0, "b": True, name: value}, saying=[f"`{name}`"])


def test_any_layout(m, a, b):
    unaligned = np.frombuffer(b"\0" + a.tobytes(), np.float32, offset=1).reshape(3, 4)
    for view in (
        np.asfortranarray(a),
        a[::-1],
        np.broadcast_to(a[0], (3, 4)),
        a.astype(">f4"),
        unaligned,
        a.view(np.recarray),
        pickle.loads(pickle.dumps(a)),
    ):
        same(m.add(view, b), f32(view) + b)
    same(m.wide(np.array([1, 2], np.longlong)), np.array([2, 3]))


def test_compiled_code_takes_just_the_arrays_that_are_ready(m, a):
    frozen = a.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(bytearray(49), np.float32, offset=1).reshape(3, 4)
    others = np.asfortranarray(a), a.astype(">f4"), a.view(np.recarray), f64(a), a[None], a[:2], 1.0
    needed, enter = m.add.result, m.add._call
    for x in a.copy(), frozen, unaligned, a.T.copy(), *others:
        assert (enter(a, x, a.copy()) == 0) == is_ready(x, needed, ARGUMENT_FLAGS)
        assert (enter(a, a, x) == 0) == is_ready(x, needed, RESULT_FLAGS)


def test_empty_and_half_tensors(m):
    same(m.empty(np.zeros((0, 3), "f")), (np.zeros((0, 3), "f"), f32(0)))
    x = np.array([1, -2.5, 3], ml_dtypes.bfloat16)
    same(m.half(x), x + x)
    same(m.half(x[::-1]), (x + x)[::-1])


class Exported:
    """Has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack(m, a, b):
    same(m.add(Exported(a), Exported(np.asfortranarray(b))), a + b)


def test_an_out_is_never_a_copy(m, a, b):
    class Copying(Exported):
        def __init__(self, array):
            super().__init__(array)
            self.__dlpack__ = lambda copy=None, **rest: array.__dlpack__(copy=copy is None, **rest)

    out = np.zeros_like(a)
    m.add(Copying(a), b, out=Copying(out))
    same(out, a + b)


def test_torch_tensors(m, a, b):
    torch = pytest.importorskip("torch")
    out = torch.zeros(3, 4)
    assert m.add(torch.tensor(a), torch.tensor(b.T.copy()).T, out=out) is out
    same(out.numpy(), a + b)
    same(f32(m.half(torch.tensor([1, 2, 3.5], dtype=torch.bfloat16))), f32([2, 4, 7]))
    refused(m.add, a, torch.ones(3, 4, requires_grad=True), saying=["`b`", "detach"])
    negated = torch.complex(torch.tensor(a), torch.tensor(b)).conj().imag
    refused(m.add, a, negated, saying=["`b`", "resolve_neg"])


def test_an_out_that_overlaps_itself_is_refused(m, a, b):
    out = np.lib.stride_tricks.as_strided(np.zeros(12, "f"), (3, 4), (12, 4))
    refused(m.add, a, b, out=out, saying=["`out`", "cannot be written"])


def test_options_of_the_wrong_type_are_refused(m):
    for options in {"exports": [1]}, {"exports": 1}, {"defines": [("a", 2)]}, {"defines": {1: 2}}:
        refused(kina.compile_source, "1", **options, saying=[f"`{next(iter(options))}`"])
    refused(kina.compile, "let x = 1 in\nx", saying=["compile_source"])
    refused(kina.profile, m.add, saying=["takes a library"])


def test_out_is_written_and_returned(m, a, b):
    out = (np.zeros((3, 4), "f"), np.zeros((4, 3), ">f4").T)
    assert m.pair(a, b, out=out) is out
    same((out[0], f32(out[1])), (b - a, a * b))


def test_out_may_interleave_without_overlapping(m, a, b):
    both = np.zeros((3, 8), "f")
    same(m.pair(a, b, out=(both[:, ::2], both[:, 1::2])), (b - a, a * b))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_out_may_be_the_arguments(m, a, b, order):
    want = (b - a, a * b)
    same(m.pair(a, b, out=tuple((a, b)[i] for i in order)), want)


def test_one_array_as_two_arguments_and_the_result(m, a):
    want = a + a
    same(m.add(a, a, out=a), want)


@pytest.mark.parametrize("shift", [0, 1, 39, 1599, -1, -1599])
def test_out_may_overlap_an_argument_anywhere(m, shift):
    memory = normal(4800, dtype="f")
    x, out = (memory[start : start + 1600].reshape(40, 40) for start in (1600, 1600 + shift))
    want = x.T + 1
    same(m.flip(x, out=out), want)


def test_bad_out(m, a, b):
    frozen, memory = a.copy(), np.zeros(23, "f")
    frozen.flags.writeable = False
    refused(m.add, a, b, out=frozen, saying=["`out` cannot be written"])
    refused(m.add, a, b, out=f64(a), saying=["`out`", "float64"])
    refused(m.pair, a, b, out=a, saying=["`out` needs a tuple of 2"])
    refused(m.scalars, 0, 0, 0, True, out=(np.float32(0), 0, 0, 0), saying=["`out.0`"])
    overlapping = (memory[:12].reshape(3, 4), memory[11:].reshape(3, 4))
    for out in (a, a), overlapping, (a, a[::-1]):
        refused(m.pair, b, b, out=out, saying=["`out.0` and `out.1` overlap"])


def test_a_failed_call_reports_its_code_and_the_next_one_works(m, a):
    with pytest.raises(kina.RunError, match="pick: index out of range") as caught:
        m.pick(a, 3)
    assert caught.value.code == 2
    same(m.pick(a, 2), a[2])


def test_signatures_are_shown(m):
    text = "add(a: tensor<F32, [3, 4]>, b: tensor<F32, [3, 4]>) -> tensor<F32, [3, 4]>"
    assert text in repr(m.add) and text in repr(m) and text in pydoc.render_doc(m.add)
    assert list(inspect.signature(m.add).parameters) == ["a", "b", "out"]
    assert inspect.signature(m.named) is not None
    assert {"add", "pair"} < set(dir(m)) == set(m)
    assert m.tree.parameters["p"]["b"][1] == m.tree.result["n"][0] == kina.TensorType("I32", ())
    with pytest.raises(AttributeError, match=r"does not export `ad`.*add"):
        _ = m.ad
    with pytest.raises(KeyError):
        m["ad"]
    assert "add" in copy.copy(m)


def test_concurrent_callers_get_the_bits_of_a_lone_one(m):
    xs = [normal(256, 256, dtype="f") for _ in range(48)]
    with ThreadPoolExecutor(8) as pool:
        same(tuple(pool.map(m.square, xs)), tuple(map(m.square, xs)))


def test_python_runs_during_a_call(m):
    call = threading.Thread(target=m.spin, args=(0,))
    turns = 0
    call.start()
    while call.is_alive():
        time.sleep(0)
        turns += 1
    assert turns > 20  # Were the GIL held, this thread would have a turn or two.


def test_subnormals_are_kept_beside_a_host_that_flushes_them(m):
    torch = pytest.importorskip("torch")
    x = np.full(1000000, 1e-39, "f")
    want = x * f32(0.5)
    assert torch.set_flush_denormal(True)
    try:
        got, host = m.halve(x), x[:1] * f32(0.5)
    finally:
        torch.set_flush_denormal(False)
    same(got, want)
    assert host[0] == 0 and want[0] != 0


def test_a_library_lives_as_long_as_its_functions_and_no_longer(m):
    def threads():
        gc.collect()
        return len(os.listdir("/proc/self/task"))

    x = normal(256, 256, dtype="f")
    want, before = m.square(x), threads()
    functions = [kina.compile_source(SOURCE).square for _ in range(40)]
    gc.collect()
    for function in functions:
        same(function(x), want)
    del functions, function
    assert threads() <= before + 1  # The last to be joined may linger in the listing.


def test_a_function_works_while_a_cycle_that_holds_it_is_collected(a):
    results = []

    class Holder:
        def __del__(self):
            results.append(self.add(a, a))

    holder = Holder()
    holder.add, holder.itself = kina.compile_source(SOURCE).add, holder
    del holder
    gc.collect()
    same(results[0], a + a)


def test_compiled_code_is_copied_but_never_pickled(m, a):
    same(copy.deepcopy({"m": m})["m"].add(a, a), a + a)
    same(copy.deepcopy(m.add)(a, a), a + a)
    for code in m, m.add:
        with pytest.raises(TypeError, match="in each process"):
            pickle.dumps(code)


def test_a_list_and_a_missing_export_come_with_a_fix(m):
    with pytest.raises(kina.ArgumentError, match=r"np\.array\(\.\.\., 'int64'\)"):
        m.wide([1, 2])
    with pytest.raises(AttributeError, match="--check --export loose"):
        _ = m.loose
