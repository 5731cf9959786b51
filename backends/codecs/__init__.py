"""The built-in codecs, one family to a file. Importing this package registers them.

Emitters copy the source of `encode`, `decode` and whatever those call, so kernels use only their
arguments, builtins and one another.
"""

from schedc.backends.codecs.floats import BF16, FP8
from schedc.backends.codecs.levels import QSGD, Int4, Int8, TernGrad
from schedc.backends.codecs.powersgd import PowerSGD
from schedc.backends.codecs.sign import Sign
from schedc.backends.codecs.topk import TopK

__all__ = ["BF16", "FP8", "QSGD", "Int4", "Int8", "PowerSGD", "Sign", "TernGrad", "TopK"]
