"""The three public passes alone give text that upstream MLIR runs, with the right values."""

import ctypes
import itertools
import math

import numpy as np
import pytest
from kit import ROOT, command, f32, i32, normal, same, signature
from ml_dtypes import bfloat16
from ops.oracles import interpreted

from kina.backend.toolchain import find_toolchain

PASSES = "builtin.module(kina-reverse-ad,kina-destructure,convert-kina-to-linalg)"
UPSTREAM = [
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map}",
    "func.func(llvm-request-c-wrappers)",
    "convert-linalg-to-loops",
    "memref-expand",
    "expand-strided-metadata",
    "lower-affine",
    "arith-expand{include-bf16}",
    "convert-scf-to-cf",
    "convert-math-to-libm",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
]

# Upstream's lowering of a strided copy calls this, which it keeps in a library for its runner.
MEMREF_COPY = """
#include <stdint.h>
#include <string.h>
typedef struct { char *allocated, *data; int64_t offset, sizes_and_strides[]; } ranked;
typedef struct { int64_t rank; ranked *memref; } unranked;
static char *at(const unranked *m, int64_t n, int64_t bytes) {
  int64_t position = m->memref->offset, *sizes = m->memref->sizes_and_strides;
  for (int64_t axis = m->rank - 1; axis >= 0; n /= sizes[axis--])
    position += n % sizes[axis] * sizes[m->rank + axis];
  return m->memref->data + position * bytes;
}
void memrefCopy(int64_t bytes, unranked *from, unranked *to) {
  int64_t count = 1;
  for (int64_t axis = 0; axis < from->rank; axis++) count *= from->memref->sizes_and_strides[axis];
  while (count--) memcpy(at(to, count, bytes), at(from, count, bytes), bytes);
}
"""


def descriptor(array):
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    words = [array.ctypes.data] * 2 + [0, *array.shape, *strides]
    return (ctypes.c_int64 * len(words))(*words)


def call(function, arguments, like):
    """The results, which have the dtypes and ranks of the arrays in `like`."""
    returned = (ctypes.c_int64 * sum(3 + 2 * array.ndim for array in like))()
    function(returned, *map(descriptor, arguments))
    words, results = iter(returned), []
    for array in like:
        _, data, _, *axes = itertools.islice(words, 3 + 2 * array.ndim)
        shape = axes[: array.ndim]
        contents = ctypes.string_at(data, math.prod(shape) * array.itemsize)
        results.append(np.frombuffer(contents, array.dtype).reshape(shape))
    return tuple(results)


def run_upstream(source, name, arguments, like, folder):
    return call(built_upstream(source, name, folder), list(arguments), like)


def built_upstream(source, name, folder):
    tools = find_toolchain().tools
    text = command("kinac", source, "--emit", "kina", "--export", name).stdout
    text = command("kina-opt", f"--pass-pipeline={PASSES}", input=text).stdout
    pipeline = f"--pass-pipeline=builtin.module({','.join(UPSTREAM)})"
    text = command(tools["mlir-opt"], pipeline, input=text).stdout
    text = command(tools["mlir-translate"], "--mlir-to-llvmir", input=text).stdout
    flags = ["-O0", "-relocation-model=pic", "-filetype=obj"]
    command(tools["llc"], *flags, "-o", folder / "f.o", input=text)
    (folder / "copy.c").write_text(MEMREF_COPY)
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic"]  # the C library has a `step` too
    command("cc", *flags, "f.o", "copy.c", "-lm", "-o", "f.so", cwd=folder)
    return ctypes.CDLL(str(folder / "f.so"))[f"_mlir_ciface_{name}"]


@pytest.mark.parametrize("example", ["sgd_step", "ad_sgd_step"])
def test_the_sgd_examples(example, tmp_path):
    w, g, lr = normal(4, 8, dtype="f"), normal(4, 8, dtype="f"), f32([[0.1]])
    arguments, want = ([w, g, lr], w - lr * g) if example == "sgd_step" else ([w, lr], w + lr)
    source = ROOT / "examples" / f"{example}.kina"
    same(run_upstream(source, "step", arguments, [want], tmp_path), (want,))


def test_every_kind_of_op(tmp_path):
    args = {"t": normal(5, 3), "w": normal(3, 3), "i": i32([4, 0, 4, 1]), "at": i32(1)}
    t, w, i, _ = args.values()
    source = tmp_path / "all.kina"
    source.write_text(f"""
        let f = fn({signature(args)}) {{
          let project = fn(t, w) {{ sum(tanh(gather(t, i).matmul(w))) }} in
          let (y, dt, dw) = handle project(t, w) with reverseMode in
          let (last, sums) = scan(fn(c, row) {{ (c + row, c) }}, zeros(F64, [3]), t) in
          let moved = t.update_slice(0, at, w).slice(1, at, 2).transpose().reshape([10]) in
          let chosen = if y > 1000 then w else -w in
          let joined = concat((last, constant(F64, [-inf, -0.0]), iota(F64, [2], 0)), 0) in
          let best = argmax(t, 1) in
          let peaks = take_along_axis(t, best.reshape([5, 1]), 1) in
          (y, dt, dw, sums, moved, chosen, joined, best, peaks, min(t, 0) < 0)
        }} in""")
    h = np.tanh(t[i] @ w)
    want = (
        h.sum(),
        np.eye(5)[i].T @ (1 - h * h) @ w.T,
        t[i].T @ (1 - h * h),
        np.cumsum(t, 0) - t,
        np.concatenate([t[:1], w, t[4:]])[:, 1:].T.reshape(10),
        -w,
        np.concatenate([t.sum(0), [-np.inf, -0.0, 0, 1]]),
        i32(t.argmax(1)),
        t.max(1, keepdims=True),
        t.min(0) < 0,
    )
    same(run_upstream(source, "f", args.values(), want, tmp_path), want, 1e-12, 1e-12)


def test_bf16_and_the_definitions_of_composites(tmp_path):
    x = (normal(2, 5) * 4).astype(bfloat16)
    source = tmp_path / "halves.kina"
    source.write_text(f"""let f = fn({signature({"x": x})}) {{
      (x * x, cumsum(x.cast(F32), 1), argsort(x), x.matmul(x.transpose()))
    }} in""")
    wide = f32(x)
    order = i32(wide.argsort(kind="stable"))
    want = x * x, wide.cumsum(1), order, (wide @ wide.T).astype(bfloat16)
    same(run_upstream(source, "f", [x], want, tmp_path), want)


def test_run_time_sizes(tmp_path):
    text = """import nn in
    let _folded = fn(rows) { tanh(rows) / shape(rows)[0] } in
    let f = fn<?b, ?t>(x: tensor<F64, [b, t, 3]>, w: tensor<F64, [3, 3]>) {
      let loss = fn(x) { sum(_folded(x.reshape([-1, 3]).matmul(w))) } in
      let (y, dx) = handle loss(x) with reverseMode in
      let rest = x[0, 1:] in
      let order = argsort(rest[:, 0]) in
      let (_, sums) = scan(fn(c, row) { (c + row, c) }, zeros(F64, [3]), rest) in
      let joined = concat((x, x[:, -1:]), 1).flip(1).windows(1, 2)[:, ::2] in
      let chosen = if y > 0 then mean(x, 1) else max(x, 1) in
      (y, dx, rest[order], scatter_add(rest, order, sums), cumsum(x, 1), joined, chosen)
    } in"""
    (source := tmp_path / "sizes.kina").write_text(text)
    function, evaluate = built_upstream(source, "f", tmp_path), interpreted(text)
    for b, t in (1, 1), (2, 2), (3, 70):
        arguments = normal(b, t, 3), normal(3, 3)
        want = tuple(evaluate("f", *arguments))
        same(call(function, arguments, want), want, 1e-12, 1e-12)
