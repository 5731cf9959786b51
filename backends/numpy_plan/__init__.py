"""A proved module as a standalone Python file that needs only numpy."""

from schedc.backends.numpy_plan.document import emit

__all__ = ["emit"]
