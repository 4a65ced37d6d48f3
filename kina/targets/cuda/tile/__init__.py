"""The tile generator: kernels in Triton's dialect, in which a block works on whole tiles."""
