"""Arrays in GPU memory, and calls that take them."""
