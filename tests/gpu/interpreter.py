"""Runs a tile kernel on NumPy, one block after another, for the stand-in driver.

It checks each access against its operand's extent, each promise of alignment, and that no block
touches an element that another block writes. Triton answers for the threads within a block.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import TensorType

_DTYPES = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8", "f16": "f2", "f32": "f4"}
_DTYPES |= {"f64": "f8", "bf16": ml_dtypes.bfloat16}
_NOBODY, _SEVERAL = -1, -2

_libm_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL("libm.so.6")))


class Fault(Exception):
    pass


@cache
def dtype_of(type):
    return np.dtype(_DTYPES[str(type.element_type if isinstance(type, TensorType) else type)])


def _unsigned(x):
    return x.view(f"u{x.itemsize}") if x.dtype.kind == "i" else x


def _on_unsigned(function):
    return lambda x, y: np.asarray(function(_unsigned(x), _unsigned(y))).view(x.dtype)


def _extremum(function, wins_a_tie):
    """NaN passes on, and -0 is below 0."""
    return lambda x, y: np.where(x == y, np.where(wins_a_tie(x), x, y), function(x, y))


def _fma(x, y, z):
    if x.dtype == np.float32:  # the product is exact in F64
        return x.astype("f8") * y + z
    triples = np.stack([x, y, z], -1).reshape(-1, 3).view("V24")
    distinct, places = np.unique(triples, return_inverse=True)
    results = [_libm_fma(*triple) for triple in distinct.view("f8").reshape(-1, 3).tolist()]
    return np.array(results)[places].reshape(x.shape)


def _shift(function):
    """Past the width the result is undefined, so it is made to show."""

    def shift(x, count):
        return np.where(_unsigned(count) < 8 * x.itemsize, function(x, count), 0x55)

    return shift


_ELEMENTWISE = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf"), np.divide),
    **dict.fromkeys(("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi"), np.asarray),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    "fptoui": lambda x: x.astype("u8"),
    "divsi": lambda x, y: (x - np.fmod(x, y)) // y,
    "remsi": np.fmod,
    "divui": _on_unsigned(np.floor_divide),
    "remui": _on_unsigned(np.remainder),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": _shift(np.left_shift),
    "shrsi": _shift(np.right_shift),
    "shrui": _shift(_on_unsigned(np.right_shift)),
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxui": _on_unsigned(np.maximum),
    "minui": _on_unsigned(np.minimum),
    "maximumf": _extremum(np.maximum, lambda x: ~np.signbit(x)),
    "minimumf": _extremum(np.minimum, np.signbit),
    "maxnumf": np.fmax,
    "select": np.where,
    "absf": np.abs,
    "fma": _fma,
}
_INSTRUCTIONS = {
    "cvt.rmi": np.floor,
    "cvt.rpi": np.ceil,
    "cvt.rni": np.rint,
    "sqrt.rn": np.sqrt,
    "ex2.approx": np.exp2,
    "lg2.approx": np.log2,
    "rcp.approx": np.reciprocal,
}
_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_ORDERS |= {"gt": np.greater, "ge": np.greater_equal}


def _flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(np.zeros_like(x), x), x)


def _compare_floats(predicate, x, y):
    is_unordered = np.isnan(x) | np.isnan(y)
    if predicate in ("uno", "ord"):
        return is_unordered == (predicate == "uno")
    return np.where(is_unordered, predicate[0] == "u", _ORDERS[predicate[1:]](x, y))


def _compare_integers(predicate, x, y):
    x, y = (_unsigned(x), _unsigned(y)) if predicate[0] == "u" else (x, y)
    return _ORDERS[predicate[-2:]](x, y)


class _Operand(NamedTuple):
    """A parameter's elements, and for each the block that has written it and that has read it."""

    elements: np.ndarray
    writers: np.ndarray
    readers: np.ndarray


class _Pointer(NamedTuple):
    operand: _Operand
    offsets: np.ndarray


class _Descriptor(NamedTuple):
    pointer: _Pointer
    sizes: list
    strides: list


def _operands(addresses, dtypes, counts):
    """Parameters that overlap share their records, which have an entry for each byte."""
    spans = sorted(
        (a, a + d.itemsize * n) for a, d, n in zip(addresses, dtypes, counts, strict=True)
    )
    merged = []
    for start, stop in spans:
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    records = {(a, b): np.full((2, b - a), _NOBODY, np.int32) for a, b in merged}
    for address, dtype, count in zip(addresses, dtypes, counts, strict=True):
        size = dtype.itemsize * count
        elements = np.frombuffer((ctypes.c_char * size).from_address(address), dtype)
        first, both = next((a, r) for (a, b), r in records.items() if a <= address < b)
        yield _Operand(elements, *both[:, address - first :][:, : size : dtype.itemsize])


class Interpreter:
    inexact_ops = half_roundings = 0
    """How many ops have run whose rounding a real GPU need not share, and how many to a half."""

    def __init__(self, kernel):
        self._body, self.blocks = kernel.body.block, kernel.blocks.value.data
        facts = [{k: v.value.data for k, v in each.data.items()} for each in kernel.arg_attrs]
        self._dtypes = [dtype_of(argument.type.pointee) for argument in self._body.args]
        self._counts = [each["kina.extent"] for each in facts]
        self._alignments = [each["tt.divisibility"] for each in facts]
        self.sizes = [d.itemsize * n for d, n in zip(self._dtypes, self._counts, strict=True)]
        self._programs = {}

    def run(self, parameters):
        addresses = parameters[: len(self.sizes)]
        if any(a % b for a, b in zip(addresses, self._alignments, strict=True)):
            raise Fault("a pointer is less aligned than was promised")
        operands = _operands(addresses, self._dtypes, self._counts)
        pointers = [_Pointer(operand, np.int64(0)) for operand in operands]
        with np.errstate(all="ignore"):
            for block in range(self.blocks):
                self._block, self._values = block, {}
                self._run(self._body, pointers)

    def _run(self, block, arguments):
        """Gives the operands of the block's last op."""
        if block not in self._programs:
            ops = list(block.ops)[:-1]
            self._programs[block] = [(self._rule(op), op, tuple(op.operands)) for op in ops]
        values = self._values
        values.update(zip(block.args, arguments, strict=True))
        for rule, op, operands in self._programs[block]:
            result = rule(op, *[values[operand] for operand in operands])
            if isinstance(result, list):
                values.update(zip(op.results, result, strict=True))
            elif result is not None:
                values[op.results[0]] = result
        return [values[operand] for operand in block.last_op.operands]

    def _rule(self, op):
        name = op.name.partition(".")[2]
        if name not in _ELEMENTWISE:
            return getattr(self, f"_{name}")
        function, dtype = _ELEMENTWISE[name], dtype_of(op.results[0].type)
        if name == "trunci" and dtype.kind == "b":
            function = lambda x: x & 1  # noqa: E731
        is_inexact = op.name == "arith.divf" and dtype == np.float32
        is_to_half = name == "truncf" and dtype.itemsize == 2

        def rule(_, *xs):
            Interpreter.inexact_ops += is_inexact
            Interpreter.half_roundings += is_to_half
            return np.asarray(function(*xs)).astype(dtype, copy=False)

        return rule

    def _constant(self, op):
        return np.array(op.value.value.data).astype(dtype_of(op.result.type))

    def _cmpf(self, op, x, y):
        code = op.properties["predicate"].value.data
        return np.asarray(_compare_floats(arith.CMPF_COMPARISON_OPERATIONS[code], x, y))

    def _cmpi(self, op, x, y):
        code = op.properties["predicate"].value.data
        return np.asarray(_compare_integers(arith.CMPI_COMPARISON_OPERATIONS[code], x, y))

    def _elementwise_inline_asm(self, op, x):
        opcode = ".".join(op.asm_string.data.split(".")[:2])
        Interpreter.inexact_ops += "approx" in opcode
        flush = _flushed if ".ftz." in op.asm_string.data else np.asarray
        return flush(_INSTRUCTIONS[opcode](flush(x)))

    def _bitcast(self, op, x):
        return x.view(dtype_of(op.result.type))

    def _get_program_id(self, _):
        return np.array(self._block, np.int32)

    def _make_range(self, op):
        return np.arange(op.start.value.data, op.end.value.data, dtype=np.int32)

    def _broadcast(self, op, x):
        shape = op.result.type.get_shape()
        if isinstance(x, _Pointer):
            return x._replace(offsets=np.broadcast_to(x.offsets, shape))
        return np.full(shape, x, x.dtype)

    _splat = _broadcast

    def _reshape(self, op, x):
        return x.reshape(op.result.type.get_shape())

    _expand_dims = _reshape

    def _trans(self, op, x):
        return x.transpose(op.order.get_values())

    def _split(self, _, x):
        return [x[..., 0], x[..., 1]]

    def _dot(self, _, lhs, rhs, accumulator):
        Interpreter.inexact_ops += accumulator.dtype.kind == "f"
        return lhs.astype(accumulator.dtype) @ rhs.astype(accumulator.dtype) + accumulator

    def _reduce(self, op, x):
        combiner = op.combine.block.first_op
        combine, x = self._rule(combiner), np.moveaxis(x, op.axis.value.data, 0)
        Interpreter.inexact_ops += combiner.name in ("arith.addf", "arith.mulf")
        while len(x) > 1:
            x = combine(None, x[: len(x) // 2], x[len(x) // 2 :])
        return np.asarray(x[0])

    def _scan(self, op, x):
        assert op.combine.block.first_op.name in ("arith.addf", "arith.addi")
        Interpreter.inexact_ops += x.dtype.kind == "f"
        return np.cumsum(x, op.axis.value.data, x.dtype)

    def _barrier(self, _):
        pass

    def _for(self, op, start, stop, step, *carry):
        for index in range(start, stop, step):
            carry = self._run(op.body.block, [np.array(index, start.dtype), *carry])
        return list(carry)

    def _while(self, op, *carry):
        while (state := self._run(op.before_region.block, carry))[0]:
            carry = self._run(op.after_region.block, state[1:])
        return state[1:]

    def _if(self, op, condition):
        region = op.true_region if condition else op.false_region
        return self._run(region.block, []) if region.blocks else []

    def _addptr(self, _, pointer, offset):
        return pointer._replace(offsets=pointer.offsets + offset.astype(np.int64))

    def _touch(self, operand, offsets, is_write):
        if not offsets.size:
            return
        if offsets.min() < 0 or offsets.max() >= len(operand.elements):
            raise Fault(f"an access out of bounds, by block {self._block}")
        writers, readers = operand.writers[offsets], operand.readers[offsets]
        others_read = (readers != _NOBODY) & (readers != self._block)
        others_wrote = (writers != _NOBODY) & (writers != self._block)
        if others_wrote.any() or (is_write and others_read.any()):
            raise Fault(f"a race between blocks, by block {self._block}")
        if is_write:
            operand.writers[offsets] = self._block
        else:
            operand.readers[offsets] = np.where(others_read, _SEVERAL, self._block)

    def _load(self, _, pointer, mask=None, other=None):
        operand, offsets = pointer.operand, np.asarray(pointer.offsets)
        if mask is None:
            self._touch(operand, offsets.ravel(), is_write=False)
            return np.asarray(operand.elements[offsets])
        self._touch(operand, offsets[mask], is_write=False)
        return np.where(mask, operand.elements[np.where(mask, offsets, 0)], other)

    def _store(self, _, pointer, value, mask=None):
        mask = np.ones(value.shape, bool) if mask is None else mask
        offsets = np.asarray(pointer.offsets)[mask]
        self._touch(pointer.operand, offsets, is_write=True)
        if len(np.unique(offsets)) < len(offsets):
            raise Fault(f"a race within one store, by block {self._block}")
        pointer.operand.elements[offsets] = value[mask]

    def _make_tensor_descriptor(self, op, pointer, *numbers):
        elements, rank = pointer.operand.elements, len(numbers) // 2
        sizes, strides = list(map(int, numbers[:rank])), list(map(int, numbers[rank:]))
        counts = [int(pointer.offsets), op.result.type.tile.get_shape()[-1], *strides[:-1]]
        if strides[-1] != 1 or elements.ctypes.data % 16:
            raise Fault("a matrix that TMA cannot copy")
        if any(count * elements.itemsize % 16 for count in counts):
            raise Fault("a matrix that TMA cannot copy")
        return _Descriptor(pointer, sizes, strides)

    @staticmethod
    def _box(descriptor, corner, shape):
        offsets, inside = descriptor.pointer.offsets, True
        axes = zip(np.indices(shape), corner, descriptor.sizes, descriptor.strides, strict=True)
        for index, start, size, stride in axes:
            offsets, inside = offsets + (index + start) * stride, inside & (index + start < size)
        return descriptor.pointer._replace(offsets=offsets), inside

    def _descriptor_load(self, op, descriptor, *corner):
        box = self._box(descriptor, corner, op.result.type.get_shape())
        return self._load(op, *box, np.zeros((), dtype_of(op.result.type)))

    def _descriptor_store(self, op, descriptor, value, *corner):
        if descriptor.sizes[-1] * value.itemsize % 16:
            raise Fault("a store by TMA whose rows end within 16 bytes")
        pointer, inside = self._box(descriptor, corner, value.shape)
        self._store(op, pointer, value, inside)
