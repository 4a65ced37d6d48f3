"""Direct convolution: a product whose kernel is generated for its windows and its epilogue.

| Module | Holds |
|---|---|
| `select` | Which products run so, and the packing of their right operand |
| `blocking` | Their register tiles, their slabs of k, and the grid that threads share |
| `kernel` | The code for one block of rows and one panel of columns |
"""
