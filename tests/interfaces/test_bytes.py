"""`I8` and `U8` through each interface."""

import numpy as np
import pytest
from kit import command, same

import kina
from kina.tools.kinac import main

SOURCE = """let swap = fn(a: tensor<I8, [3]>, b: tensor<U8, []>) {
  (a.cast(U8), b.cast(I8))
} in"""
A, B = np.array([-128, -1, 127], np.int8), np.array(200, np.uint8)
SWAPPED = A.view(np.uint8), B.view(np.int8)
CALLER = """#include "libbytes.h"
int main(void) {
  int8_t a[3] = {-128, -1, 127}, d;
  uint8_t b = 200, c[3];
  kina_memref_i8_1 va = kina_view_i8_1(a, 3);
  kina_memref_u8_0 vb = kina_view_u8_0(&b);
  kina_memref_u8_1 vc = kina_view_u8_1(c, 3);
  kina_memref_i8_0 vd = kina_view_i8_0(&d);
  return bytes_swap(&va, &vb, &vc, &vd) || c[0] != 128 || c[1] != 255 || d != -56;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    (folder / "bytes.kina").write_text(SOURCE)
    assert main([str(folder / "bytes.kina"), "-o", str(folder / "libbytes.so")]) == 0
    return folder


def test_from_python(folder):
    swap = kina.load(folder / "libbytes.so").swap
    same(swap(A, B), SWAPPED)
    same(swap(A, 200), SWAPPED)
    for arguments in (A, 256), (A.view(np.uint8), B), (A > 0, B):
        with pytest.raises(kina.ArgumentError):
            swap(*arguments)


def test_from_c(folder):
    (folder / "caller.c").write_text(CALLER)
    command("cc", "-Wall", "-Werror", "caller.c", folder / "libbytes.so", "-o", "c", cwd=folder)
    command(folder / "c")


def test_saved(tmp_path):
    kina.save_tree(tmp_path / "bytes", (A, B))
    same(kina.load_tree(tmp_path / "bytes")[0], (A, B))
