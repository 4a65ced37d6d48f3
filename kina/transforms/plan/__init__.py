"""Passes on the `plan` dialect that every target shares.

| Module | Its job |
|---|---|
| `bufferize/` | From linalg on tensors to work on views of buffers |
| `fusion/` | Contractions gain their parts, and nests are grouped into kernels |
| `memory/` | Copies are removed, and temporaries share an arena |
| `rewriting` | What these and the targets use to edit a plan |
| `estimates` | Counts of arithmetic and of bytes |
"""
