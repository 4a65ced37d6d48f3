"""A few small functions, for the tests of what calls them."""

import sys
from functools import cache

from kit import command

from gpu.driver import stand_in
from gpu.emulator import Program

SOURCE = """
type X = tensor<F32, [2, 3]> in
let axpy = fn(a: tensor<F32, []>, x: X, y: X) { a.broadcast([2, 3]) * x + y } in
let every_call = fn(x: tensor<F32, [2, 3], @host>, y: X, i: tensor<I32, []>) {
  ((x.to(@device).gather(i) * constant(F32, [1, 2, 3])).to(@host), y)
} in
let on_host = fn(x: tensor<F32, [3], @host>) { -x } in
let pair = fn(x: X) { (x + 1, x + 2) } in
let trees = fn(p: {a: X, b: (tensor<I32, []>, X)}, s: tensor<F32, []>) {
  let (n, y) = p.b in
  {u: p.a * s.broadcast([2, 3]), v: (y, n + 1)}
} in
let huge = fn(x: tensor<F32, []>) {
  let y = x.broadcast([100000, 100000]) + iota(F32, [100000, 100000], 0) in
  sum(matmul(y, y))
} in
"""
program = cache(lambda: Program(SOURCE, tiles=False))


def in_a_new_process(tmp_path, script, **environment):
    (tmp_path / "lib.so").write_bytes(program().binary)
    start = "import ctypes, os, numpy as np, kina\nx = np.ones((2, 3), 'f')\nif True:"
    environment["LD_LIBRARY_PATH"] = str(stand_in().folder)
    done = command(sys.executable, "-c", start + script, cwd=tmp_path, env=environment)
    return done.stdout.splitlines()
