"""Kernels written thread by thread, in the upstream `gpu` dialect."""
