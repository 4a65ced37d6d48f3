"""Direct convolution: a product whose kernel is generated for its windows and its epilogue.

| Module | Holds |
|---|---|
| `select` | Which products run so |
| `packing` | The order in which their operands are stored |
| `blocking` | Their register tiles, their slabs of k, and the grid that threads share |
| `rows`, `folding` | How the kernel finds its rows, and fills the vectors of a narrow panel |
| `kernel` | The code for one block of rows and one panel of columns |
"""
