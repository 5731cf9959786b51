"""The reference meaning of the IR: any well-formed module, run in numpy on all chips at once."""

from schedc.backends.interpreter.stepping import step
from schedc.backends.interpreter.tracing import Frame, trace

__all__ = ["Frame", "step", "trace"]
