"""MSCCL XML, the format that MSCCL and RCCL execute, in and out. See docs/msccl.md."""

from schedc.backends.msccl.exporter import emit
from schedc.backends.msccl.importer import read

__all__ = ["emit", "read"]
