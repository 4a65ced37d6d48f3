"""Prints the product's kernels for an element type and the features that follow it."""

import sys

from kina.targets.cpu.description import Processor
from kina.targets.cpu.gemm import kernels_mlir

element, *features = sys.argv[1:]
print(kernels_mlir(Processor("x86_64-unknown-linux-gnu", "x86-64", frozenset(features)), element))
