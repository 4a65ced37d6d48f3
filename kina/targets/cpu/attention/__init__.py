"""Attention on the CPU, forward and backward, in tiles that stay in cache.

| File | Holds |
|---|---|
| `select.py` | which ops the kernels take, and in what form |
| `schedule.py` | how the scores are cut up, and the scratch that this needs |
| `outline.py` | the functions that the kernels call: the op's regions, and what its mask hides |
| `table.py` | the call |
| `attention.c`, `attention_gradient.c` | the kernels, which every program shares |
| `attention_streams.c` | their products for a few queries, as in decoding |
"""
