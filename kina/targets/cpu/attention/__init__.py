"""Attention on the CPU, forward and backward, in tiles that stay in cache.

| File | Holds |
|---|---|
| `select.py` | which ops the kernels take, and in what form |
| `outline.py` | the functions that the kernels call: the op's regions, and what its mask hides |
| `calls.py` | the tables |
| `attention_blocking.h` | how the scores are cut up, and the scratch that this needs |
| `attention.c`, `attention_gradient.c` | the kernels, which every program shares |
| `inner_loops.py` | their generated loops, beside those of the matrix product |
"""
