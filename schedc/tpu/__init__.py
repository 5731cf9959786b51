"""What the TPU compiler makes of a schedule. It runs ahead of time, with no TPU."""

from schedc.tpu.report import Report, compile_for_tpu

__all__ = ["Report", "compile_for_tpu"]
