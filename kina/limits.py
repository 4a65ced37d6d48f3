"""The stated limits on a program. Each is far above real use, and `docs/errors.md` lists them."""

SOURCE_CHARACTERS = 2 * 2**20
"""The length of one file."""

NESTING = 100
"""Expressions, types or patterns inside each other. Chains of lets and operators do not nest."""

CALL_DEPTH = 200
"""Calls and imports in progress at once."""

EVALUATION_DEPTH = 2_000
"""Expressions in progress at once, through all of those calls."""

WORK = 1_000_000
"""Steps of elaboration. A step is one expression, or a few elements of a list or tree."""

INLINED_OPS = 200_000
"""The tensor operations of one function, with every call inlined."""

INTEGER_BITS = 512
"""The magnitude of a compile-time integer."""

VALUE_PARTS = 250_000
"""The elements of one list, tuple or record, nested ones included."""

VALUE_DEPTH = 64
"""Lists, tuples and records inside each other."""

FORMULA_CHARACTERS = 2_000
"""One number or condition that depends on run-time sizes, written out in full."""

RANK = 16
"""The axes of one tensor."""

TENSOR_BYTES = 2**40
"""The size of one tensor. An axis of size 0 counts as one of size 1."""

MAPPED_BYTES = 2**50
"""The size of a tensor with the axes that `map` adds, if the tensor is never stored."""

ERRORS = 20
"""The errors reported by one build."""
