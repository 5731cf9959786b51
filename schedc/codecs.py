"""Codecs for `compile(compression=...)`, and the means to add one.

>>> str(TopK(k=10))
'topk(k=10, momentum=0.0, warmup=0, recompress=false)'
"""

from schedc.backends.codecs import BF16, FP8, QSGD, Int4, Int8, PowerSGD, Sign, TernGrad, TopK
from schedc.ir.codec import Codec, register

__all__ = [
    "BF16",
    "FP8",
    "QSGD",
    "Codec",
    "Int4",
    "Int8",
    "PowerSGD",
    "Sign",
    "TernGrad",
    "TopK",
    "register",
]
