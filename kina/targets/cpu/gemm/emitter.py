"""Writes the MLIR of the kernels: integers, addresses, vectors and structured control flow.

Operands are bare pointers, since a memref could not describe strides of any sign.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from kina.targets.cpu.gemm.tiling import Tiling

INTEGER = "i64"
POINTER = "!llvm.ptr"

_LEAST_ALIGNMENT = 2
"""That of a half type, which may be read in pairs."""

_PMADDWD = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}

# The kernels are unrolled here where it pays. More would only cost compile time.
_AS_WRITTEN = (
    "{loop_annotation = #llvm.loop_annotation<"
    "vectorize = <disable = true>, unroll = <disable = true>>}"
)


@dataclass(frozen=True)
class Value:
    """An SSA value. `+` on an address steps over elements."""

    emitter: "Emitter"
    name: str
    type: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: "Integer") -> "Value":
        if self.type == POINTER:
            return self.emitter.address(self, other, self.emitter.tiling.element)
        return self.emitter.arith("addi", self, other)

    def __sub__(self, other: "Integer") -> "Value":
        return self.emitter.arith("subi", self, other)

    def __mul__(self, other: "Integer") -> "Value":
        return self.emitter.arith("muli", self, other)

    def __floordiv__(self, other: "Integer") -> "Value":
        return self.emitter.arith("divui", self, other)

    def at_most(self, other: "Integer") -> "Value":
        return self.emitter.arith("minsi", self, other)

    def rounded_down(self, multiple: int) -> "Value":
        return self // multiple * multiple


Integer = Value | int


def _commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _types(values: Iterable[Value]) -> str:
    return _commas(value.type for value in values)


def _lanes(vector: Value) -> int:
    return int(vector.type.removeprefix("vector<").partition("x")[0])


class Emitter:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self._lines: list[str] = []
        self._depth = 0
        self._numbers = count()

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def _write(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def _fresh(self, type: str) -> Value:
        return Value(self, f"%v{next(self._numbers)}", type)

    def _define(self, operation: str, type: str) -> Value:
        result = self._fresh(type)
        self._write(f"{result} = {operation}")
        return result

    @contextmanager
    def _region(self, head: str, tail: str = "") -> Generator[None]:
        self._write(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._write(f"}} {tail}".rstrip())

    # Functions and control flow

    def _symbol(self, name: str) -> str:
        return f"@kina_{name}_{self.tiling.variant}"

    @contextmanager
    def function(self, name: str, **parameters: str) -> Generator[list[Value]]:
        """Defines `kina_<name>_<variant>`, which only the library itself can call."""
        values = [Value(self, f"%{key}", type) for key, type in parameters.items()]
        signature = _commas(f"{value}: {value.type}" for value in values)
        head = f"llvm.func hidden {self._symbol(name)}({signature})"
        with self._region(head + " attributes {no_inline, no_unwind}"):
            yield values
            self._write("llvm.return")

    def call(self, name: str, *arguments: Value) -> None:
        signature = f"({_types(arguments)}) -> ()"
        self._write(f"llvm.call {self._symbol(name)}({_commas(arguments)}) : {signature}")

    def _range(self, index: Value, start: Integer, stop: Integer, step: Integer) -> str:
        first, last, stride = map(self.integer, (start, stop, step))
        return f"scf.for {index} = {first} to {last} step {stride}"

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Generator[Value]:
        index = self._fresh(INTEGER)
        with self._region(f"{self._range(index, start, stop, step)} : {INTEGER}", _AS_WRITTEN):
            yield index

    def fold(
        self,
        body: Callable[[Value, list[Value]], list[Value]],
        initial: Sequence[Value],
        start: Integer,
        stop: Integer,
        step: Integer = 1,
    ) -> list[Value]:
        """A loop that carries values: `body(index, carried)` gives the next ones."""
        index = self._fresh(INTEGER)
        carried = [self._fresh(value.type) for value in initial]
        results = [self._fresh(value.type) for value in initial]
        bindings = _commas(f"{new} = {old}" for new, old in zip(carried, initial, strict=True))
        head = f"{_commas(results)} = {self._range(index, start, stop, step)}"
        head += f" iter_args({bindings}) -> ({_types(initial)}) : {INTEGER}"
        with self._region(head, _AS_WRITTEN):
            self._write(f"scf.yield {_commas(body(index, carried))} : {_types(initial)}")
        return results

    @contextmanager
    def when(self, left: Value, predicate: str, right: Integer) -> Generator[None]:
        holds = self._define(f"arith.cmpi {predicate}, {left}, {self.integer(right)} : i64", "i1")
        with self._region(f"scf.if {holds}"):
            yield

    # Scalars and addresses

    def integer(self, value: Integer) -> Value:
        if isinstance(value, Value):
            return value
        return self._define(f"arith.constant {value} : {INTEGER}", INTEGER)

    def arith(self, name: str, left: Value, right: Integer) -> Value:
        return self._define(f"arith.{name} {left}, {self.integer(right)} : {left.type}", left.type)

    def address(self, base: Value, index: Integer, type: str) -> Value:
        if index == 0:
            return base
        signature = f"({POINTER}, {INTEGER}) -> {POINTER}, {type}"
        operation = f"llvm.getelementptr {base}[{self.integer(index)}] : {signature}"
        return self._define(operation, POINTER)

    def word(self, base: Value, index: Integer, type: str) -> Value:
        """Reads from an array, or from a C struct whose members all have eight bytes."""
        address = self.address(base, index, INTEGER)
        return self._define(f"llvm.load {address} : {POINTER} -> {type}", type)

    def prefetch(self, address: Value, level: int) -> None:
        """Asks for a line to be brought to the cache of that level. It never faults."""
        options = f"rw = 0 : i32, hint = {4 - level} : i32, cache = 1 : i32"
        self._write(f'"llvm.intr.prefetch"({address}) <{{{options}}}> : ({POINTER}) -> ()')

    # Memory

    def _vector_type(self, lanes: int | None = None, element: str | None = None) -> str:
        return f"vector<{lanes or self.tiling.lanes}x{element or self.tiling.element}>"

    def _alignment(self, type: str) -> str:
        return f"{{alignment = {_LEAST_ALIGNMENT} : {type}}}"

    def _load(self, address: Value, type: str) -> Value:
        operation = f"llvm.load {address} {self._alignment('i64')} : {POINTER} -> {type}"
        return self._define(operation, type)

    def load_element(self, address: Value) -> Value:
        return self._load(address, self.tiling.element)

    def load(self, address: Value, lanes: int | None = None, element: str | None = None) -> Value:
        return self._load(address, self._vector_type(lanes, element))

    def store(self, value: Value, address: Value) -> None:
        types = f"{value.type}, {POINTER}"
        self._write(f"llvm.store {value}, {address} {self._alignment('i64')} : {types}")

    def mask(self, live: Value, lanes: int | None = None) -> Value:
        """Selects the first `live` lanes."""
        type = f"vector<{lanes or self.tiling.lanes}xi1>"
        bound = self._define(f"arith.index_cast {live} : {INTEGER} to index", "index")
        return self._define(f"vector.create_mask {bound} : {type}", type)

    def load_masked(self, address: Value, mask: Value, element: str | None = None) -> Value:
        """The lanes that are left out are not read, and come back as zero."""
        zeros = self.zeros(_lanes(mask), element)
        operands = (address, mask, zeros)
        signature = f"{self._alignment('i32')} : ({_types(operands)}) -> {zeros.type}"
        return self._define(f"llvm.intr.masked.load {_commas(operands)} {signature}", zeros.type)

    def store_masked(self, value: Value, address: Value, mask: Value) -> None:
        signature = f"{self._alignment('i32')} : {_types((value, mask))} into {POINTER}"
        self._write(f"llvm.intr.masked.store {value}, {address}, {mask} {signature}")

    # Vectors

    def zeros(self, lanes: int | None = None, element: str | None = None) -> Value:
        type = self._vector_type(lanes, element)
        return self._define(f"llvm.mlir.zero : {type}", type)

    def _convert(self, operation: str, value: Value, lanes: int, element: str) -> Value:
        type = self._vector_type(lanes, element)
        return self._define(f"{operation} {value} : {value.type} to {type}", type)

    def widen(self, bits: Value, half: str) -> Value:
        """The F32 values of a vector of `i16` that holds a half type."""
        lanes = _lanes(bits)
        if half == "f16":
            halves = self._convert("arith.bitcast", bits, lanes, half)
            return self._convert("arith.extf", halves, lanes, "f32")
        wide = self._convert("arith.extui", bits, lanes, "i32")
        sixteen = self._define(f"arith.constant dense<16> : {wide.type}", wide.type)
        return self._convert("arith.bitcast", self.arith("shli", wide, sixteen), lanes, "f32")

    def broadcast(self, element: Value) -> Value:
        type = self._vector_type()
        return self._define(f"vector.broadcast {element} : {element.type} to {type}", type)

    def add(self, left: Value, right: Value) -> Value:
        return self.arith("addi" if self.tiling.element == "i32" else "addf", left, right)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        match self.tiling.variant:
            case "bf16":
                return self._dot_bf16_pairs(left, right, addend)
            case "i16":
                return self.add(self._dot_i16_pairs(left, right), addend)
            case "i32":
                return self.add(self.arith("muli", left, right), addend)
            case _ if not self.tiling.target.has_fma:  # `vector.fma` would become calls of libm
                return self.add(self.arith("mulf", left, right), addend)
            case _:
                operation = f"vector.fma {left}, {right}, {addend} : {left.type}"
                return self._define(operation, left.type)

    def _pairs(self, *vectors: Value) -> list[Value]:
        half = self.tiling.variant
        return [self._convert("llvm.bitcast", each, 2 * _lanes(each), half) for each in vectors]

    def _intrinsic(self, name: str, operands: Sequence[Value], type: str) -> Value:
        signature = f"({_types(operands)}) -> {type}"
        return self._define(
            f'llvm.call_intrinsic "{name}"({_commas(operands)}) : {signature}', type
        )

    def _dot_bf16_pairs(self, left: Value, right: Value, addend: Value) -> Value:
        operands = [addend, *self._pairs(left, right)]
        return self._intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", operands, addend.type)

    def _dot_i16_pairs(self, left: Value, right: Value) -> Value:
        name = _PMADDWD[self.tiling.target.vector_bytes]
        return self._intrinsic(name, self._pairs(left, right), left.type)

    def shuffle(self, left: Value, right: Value, picks: Iterable[int]) -> Value:
        lanes = list(picks)
        operation = f"vector.shuffle {left}, {right} {lanes} : {_types((left, right))}"
        return self._define(operation, self._vector_type(len(lanes)))

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Joins a power of two of equal vectors."""
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        left, right = self.concatenate(parts[:half]), self.concatenate(parts[half:])
        return self.shuffle(left, right, range(2 * _lanes(left)))
