"""Has a library's `device_trees.c` find the addresses of the `DeviceArray`s in a call."""

import ctypes
from collections.abc import Iterator
from ctypes import c_size_t, c_void_p, py_object

from kina.runtime.cuda.arrays import DeviceArray, type_key
from kina.runtime.cuda.driver import Driver
from kina.signature import TensorType, Type

READ_TREE = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p, py_object, c_void_p, py_object)

_WORD = ctypes.sizeof(c_void_p)
_FUNCTIONS = (
    "PyObject_Size",
    "PyDict_GetItem",
    "PyTuple_GetItem",
    "PyLong_AsVoidPtr",
    "PyList_Append",
)


def _offset_of_slot(name: str) -> int:
    probe, marker = DeviceArray.__new__(DeviceArray), object()
    setattr(probe, name, marker)
    words = (c_size_t * (DeviceArray.__basicsize__ // _WORD)).from_address(id(probe))
    return _WORD * list(words).index(id(marker))


class TreeReader:
    """A `tree_reader` for arrays of one life of the GPU's context. It keeps what it names."""

    def __init__(self, parameters: tuple[Type, ...], result: Type, owner: Driver):
        self.owner, self._trees = owner, (parameters, result)
        words = [id(tuple), 0, 0, len(self._trees)]
        words += [*self._words(parameters, None, True), *self._words(result, None, False)]
        self._nodes = (c_size_t * len(words))(*words)
        offsets = object.__basicsize__ - _WORD, *map(_offset_of_slot, ("_key", "_address"))
        functions = (c_void_p.from_buffer(ctypes.pythonapi[name]).value for name in _FUNCTIONS)
        self.fields = (c_size_t * 9)(ctypes.addressof(self._nodes), *offsets, *functions)

    def _words(self, tree: Type, name: str | None, allows_numbers: bool) -> Iterator[int]:
        label = 0 if name is None else id(name)
        if isinstance(tree, TensorType):
            key = type_key(tree, self.owner)
            yield from (id(DeviceArray), label, id(key), allows_numbers and not tree.shape)
            return
        yield from (id(type(tree)), label, 0, len(tree))
        children = tree.items() if isinstance(tree, dict) else ((None, each) for each in tree)
        for key, child in children:
            yield from self._words(child, key, allows_numbers)
