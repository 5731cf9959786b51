"""The code that emitted modules share. `library.py` copies, as text, the parts that one needs.

It may use only jax, numpy, `Any` in annotations and the other files here, and none is imported.
"""
