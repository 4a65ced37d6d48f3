"""The kernels that walk an axis: running sums, and sorts."""
