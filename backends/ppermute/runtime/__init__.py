"""The code that emitted modules share. It is never imported: the parts that one needs are copied.

It may use only jax, numpy, `Any` in annotations, and what `scope.RUNTIME` lists.
"""
