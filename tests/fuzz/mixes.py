"""How often a random program takes each step."""

from fuzz import array_steps, index_steps, transformation_steps
from fuzz.steps import (
    add,
    branch,
    broadcast,
    cast,
    compare,
    concat,
    elementwise,
    handle,
    loop,
    matmul,
    reduce,
    reshape,
    rows,
    take_along_axis,
    take_slice,
    transpose,
    update_slice,
)
from fuzz.transformation_steps import checkpoint, map_rows, while_loop

_EVERYTHING = [
    *[elementwise] * 12,
    *[reduce, matmul, update_slice, loop] * 3,
    *[transpose, take_slice, concat, rows, branch, handle, compare, cast] * 2,
    *(reshape, broadcast, take_along_axis),
    *array_steps.ALL,
    *transformation_steps.ALL,
]
_STORAGE = [
    *[update_slice, loop, add] * 4,
    *[transpose, concat, take_slice, branch] * 2,
    *(rows, reshape, matmul, handle, while_loop, checkpoint),
]
_FUSION = [
    *[add, reduce] * 5,
    *[elementwise, matmul, transpose, reshape, broadcast, take_slice] * 2,
    *(cast, concat, rows, take_along_axis),
]
_ARRAYS = [*array_steps.ALL, *[elementwise, handle] * 3, add, cast, reduce, transpose, map_rows]
_TRANSFORMATIONS = [
    *transformation_steps.ALL * 2,
    *[elementwise, branch, handle] * 3,
    *(loop, matmul, reduce, rows, take_slice, update_slice, take_along_axis, concat, transpose),
]
_INDICES = [*index_steps.ALL * 2, elementwise, add, cast, reduce, transpose, take_slice]
MIXES = (*[_EVERYTHING] * 2, _STORAGE, _FUSION, _ARRAYS, *[_TRANSFORMATIONS] * 2, _INDICES)
"""A program keeps to one mix, so that the steps that stress one pass meet each other often."""
