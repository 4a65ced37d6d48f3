"""Work that is too small, or too thin, to repay a loop nest's vectors or a product's packing.

| Module | Holds |
|---|---|
| `unroll` | The pass that picks the steps of a loop that work on a few numbers, and their buffers |
| `straight_line` | The code of those steps, which is part of the function that runs them |
| `product_shapes` | Which products have rows that fit in registers, and which way round |
| `products` | Their kernels, each generated for its sizes and strides |
| `elements` | Loads, stores and regions of scalar ops, at known offsets |
"""
