"""Backends: the numpy interpreter, the emitters and the codec kernels."""
