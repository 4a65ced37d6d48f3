"""The matrix product, called as a library's own code calls it, on each target that runs here."""

import ctypes
import itertools
import math
import mmap
import platform
import random
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_int, c_int64, c_void_p
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from backend.random_contractions import any_size
from kit import command
from sampling import all_or_sample

from kina.backend.native import ENTRY_OBJECTS, INCLUDES, CObject, NativeBuild
from kina.backend.toolchain import find_toolchain
from kina.signature import Status
from kina.targets.cpu import gemm, processors
from kina.targets.cpu.description import Processor
from kina.targets.cpu.objects import machine_of, support_objects

AVX512_TILES = "the tiles of AVX-512"
_LEVELS = all_or_sample(["x86-64-v2", "x86-64-v3"], ["x86-64-v3"])
CPUS = ["native", AVX512_TILES] + _LEVELS * (platform.machine() == "x86_64")
DTYPES = {"f32": np.float32, "f64": np.float64}
MOST_THREADS = 5

Epilogue = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_int64))


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("strides", c_int64 * 2),
        ("batch", POINTER(c_int64)),
        ("storage", c_int),
        ("evaluator", c_void_p),
    )


class Product(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("m", "n", "k", "batch_rank")),
        ("batch_sizes", POINTER(c_int64)),
        *((name, Matrix) for name in "abc"),
        ("epilogue", Epilogue),
        ("epilogue_context", c_void_p),
    )


def integers(values):
    return (c_int64 * len(values))(*values)


def matrix(array):
    strides = [stride // array.itemsize for stride in array.strides]
    return Matrix(array.ctypes.data, integers(strides[-2:]), integers(strides[:-2]))


class Fenced:
    """Room for one array at a time, which ends where the readable memory does."""

    SIZE = 1 << 25

    def __init__(self):
        memory = np.frombuffer(mmap.mmap(-1, self.SIZE + mmap.PAGESIZE), np.uint8)
        fence = c_void_p(memory.ctypes.data + self.SIZE)
        assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
        self.bytes = memory[: self.SIZE]

    def array(self, shape, dtype):
        return self.bytes.view(dtype)[-math.prod(shape) :].reshape(shape)


LAYOUTS = {
    "rows": lambda new, r, c: new(r, c),
    "columns": lambda new, r, c: new(c, r).mT,
    "padded": lambda new, r, c: new(r, c + 3)[..., 3:],
    "spread": lambda new, r, c: new(r, 2 * c)[..., 1::2],
    "reversed": lambda new, r, c: new(r, c)[..., ::-1, :],
    "one row": lambda new, r, c: new(1, c),
    "one column": lambda new, r, c: new(r, 1),
}
DENSE = list(itertools.product(["rows", "columns"], repeat=2))


class Multiplier:
    def __init__(self, library, element):
        self.run = partial(library.run_gemm, library[f"kina_gemm_{element}"])
        self.dtype, self.is_checked = DTYPES[element], True
        self.rng = np.random.default_rng(0)
        self.rooms = {name: Fenced() for name in "abc"}

    def operand(self, name, layout, batch, rows, columns, *, whole=True):
        def new(*shape):
            array = self.rooms[name].array((*batch, *shape), self.dtype)
            draw = partial(self.rng.integers, dtype=np.int8) if whole else self.rng.uniform
            array[...] = draw(-4, 5, array.shape)
            return array

        return np.broadcast_to(LAYOUTS[layout](new, rows, columns), (*batch, rows, columns))

    def multiply(self, a, b, threads=2, padding=0, epilogue=None):
        *batch, m, k = a.shape
        n = b.shape[-1]
        room = self.rooms["c"].array((*batch, m, padding + n), self.dtype)
        room[...] = np.nan
        c = room[..., padding:]
        product = Product(m, n, k, len(batch), integers(batch), *map(matrix, (a, b, c)))
        if epilogue:
            product.epilogue = Epilogue(lambda _, block: epilogue(c, *block[1:5]))
        status = self.run(ctypes.byref(product), threads, self.is_checked)
        assert Status(status) is Status.OK, (m, k, n, a.strides, b.strides, threads)
        assert np.isnan(room[..., :padding]).all()
        return c.copy()

    def check(self, m, k, n, layouts=DENSE, batch=(), threads=2):
        """Sums of small whole numbers are exact in any order."""
        for (left, right), padding in zip(layouts, itertools.cycle([0, 1, 0])):
            a, b = self.operand("a", left, batch, m, k), self.operand("b", right, batch, k, n)
            got = self.multiply(a, b, threads, padding)
            assert np.array_equal(got, a.copy() @ b.copy()), (m, k, n, left, right, padding)


class WithWideVectors(Processor):
    """It runs anywhere, since LLVM splits the vectors that it has no registers for."""

    vector_bytes, vector_registers = 64, 32


def multiplier(cpu, element, folder):
    toolchain = find_toolchain()
    host = processors.find_processor("native", toolchain)
    processor = processors.find_processor("native" if cpu == AVX512_TILES else cpu, toolchain)
    if not processor.features <= host.features:
        pytest.skip(f"this processor cannot run {cpu}")
    machine = machine_of(processor, toolchain)
    if cpu == AVX512_TILES:
        processor = WithWideVectors(*astuple(processor))
        machine = machine._replace(defines=gemm.c_defines(processor))
    with ThreadPoolExecutor() as executor:
        build = NativeBuild(toolchain, machine, folder, executor)
        objects = *support_objects(processor, [element]), *ENTRY_OBJECTS, CObject.of("checked")
        names = build.start(objects)
    sources = Path(__file__).with_name("c") / "run_gemm.c", *(f"{name}.o" for name in names)
    # Without libm, so that a call of `fmaf` fails the link.
    flags = "-shared", "-fPIC", "-pthread", "-Wl,-z,defs", "-DKINA_OK=0", "-I.", *INCLUDES
    command("cc", *flags, *sources, "-o", "gemm.so", cwd=folder)
    return Multiplier(ctypes.CDLL(str(folder / "gemm.so")), element)


@pytest.fixture(scope="module", params=itertools.product(CPUS, DTYPES), ids="-".join)
def product(request, tmp_path_factory):
    return multiplier(*request.param, tmp_path_factory.mktemp("gemm"))


# Each way of multiplying: scalars, dots, in place, streamed, packed, and each in parts of k.
METHODS = [
    (2, 3, 2),
    (1, 300, 1100),
    (3, 1500, 70),
    (2, 1101, 1003),
    (1100, 300, 1),
    (1, 9000, 1),
    (13, 400, 333),
    (67, 131, 259),
    (400, 64, 130),
    (30, 2100, 70),
    (130, 520, 530),
]


@pytest.mark.parametrize("is_checked", [True, False])
def test_random_sizes(product, is_checked, monkeypatch):
    monkeypatch.setattr(product, "is_checked", is_checked)
    rng = random.Random(is_checked)
    for _ in range(300):
        m, k, n = (any_size(rng) for _ in range(3))
        product.check(m, k, n, [rng.choice(DENSE)], threads=rng.choice([1, 2, 3, MOST_THREADS]))


def test_a_last_panel_that_is_mostly_padding_fits_the_scratch(product):
    for m, k, n in (256, 300, 200), (512, 384, 130), (768, 400, 150), (114, 969, 131):
        product.check(m, k, n, threads=1)


def test_every_size_of_tile(product):
    widths = [1, 2, 3, 4, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65]
    for m, n in itertools.product([*range(1, 8), *range(19, 25)], widths):
        product.check(m, 21, n)


def test_every_short_depth(product):
    for k, m in itertools.product(range(1, 35), [1, 7, 20]):
        product.check(m, k, 75)


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_the_edges_of_blocks(product, step):
    for m in 48, 192, 384, 1024:
        product.check(m + step, 9, 70)
        product.check(m + step, 260, 70)
    for k, m in itertools.product([128, 256, 1024, 4096], [1, 6, 25]):
        product.check(m, k + step, 67)
    for n, m in itertools.product([256, 1024, 4096], [2, 9, 25]):
        product.check(m, 256 if n == 256 else 40, n + step)


def test_streams_of_every_length(product):
    for k, m in itertools.product(range(129, 146), [1, 6]):
        product.check(m, k, 523)
    for n in range(1, 75):
        product.check(2, 9, n, [("rows", "columns")])


def test_any_strides(product):
    sizes = (2, 3, 2), (1, 40, 70), (70, 40, 1), (5, 40, 70), (9, 40, 70), (26, 300, 70)
    for m, k, n in *sizes, (2, 99, 700):
        product.check(m, k, n, itertools.product(LAYOUTS, repeat=2))
    product.check(6, 9000, 3, [("spread", "columns")])


def test_batches(product):
    for m, k, n in (2, 2, 2), (1, 64, 70), (70, 64, 1), (9, 20, 70), (64, 32, 64):
        product.check(m, k, n, batch=(3, 4))
    product.check(2, 3, 2, batch=(7, 1, 500))


def test_a_batch_that_shares_one_operand(product):
    a = product.operand("a", "rows", (3, 2), 30, 40)
    b = product.operand("b", "columns", (3, 1), 40, 70)
    assert np.array_equal(product.multiply(a, np.broadcast_to(b, (3, 2, 40, 70))), a @ b)


def test_the_bits_do_not_depend_on_the_threads(product):
    for (m, k, n), (left, right) in itertools.product(METHODS, DENSE):
        a = product.operand("a", left, (), m, k, whole=False)
        b = product.operand("b", right, (), k, n, whole=False)
        alone = product.multiply(a, b, threads=1)
        tolerance = 4 * np.finfo(product.dtype).eps * (abs(a) @ abs(b))
        assert (abs(alone - a.astype(np.float64) @ b.astype(np.float64)) <= tolerance).all()
        for threads in 2, 3, MOST_THREADS:
            assert np.array_equal(product.multiply(a, b, threads), alone), (m, k, n, threads)


def test_the_epilogue_gets_each_finished_element_once(product):
    def square_and_add_one(c, row, rows, column, columns):
        block = c[row : row + rows, column : column + columns]
        block[...] = block * block + 1

    for (m, k, n), (left, right) in itertools.product(METHODS, DENSE):
        a, b = product.operand("a", left, (), m, k), product.operand("b", right, (), k, n)
        got = product.multiply(a, b, threads=3, epilogue=square_and_add_one)
        assert np.array_equal(got, (a @ b) ** 2 + 1), (m, k, n, left, right)


def test_an_infinity_reaches_only_its_own_row_and_column(product):
    def ones(*shape):
        return np.ones(shape, product.dtype)

    for (m, k, n), (left, right) in itertools.product(METHODS, DENSE):
        a, b = LAYOUTS[left](ones, m, k), LAYOUTS[right](ones, k, n)
        a[-1, -1] = b[-1, -1] = np.inf
        want = np.full((m, n), float(k))
        want[-1] = want[:, -1] = np.inf
        assert np.array_equal(product.multiply(a, b), want), (m, k, n, left, right)


def test_a_long_sum_does_not_stall(product):
    k = 2**24 + 2**20
    for m, n in (1, 1), (7, 2):
        a = np.broadcast_to(np.ones(k, product.dtype), (m, k))
        b = np.broadcast_to(np.ones(n, product.dtype), (k, n))
        assert (product.multiply(a, b) == k).all()
    assert product.multiply(a[:1], a[:1].T) == k
