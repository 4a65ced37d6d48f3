"""The kernels along an axis: running sums, and sorts."""
