import pytest

import schedc
from schedc.support.errors import warn

INSIDE = """
import contextlib, functools

class Thing:
    @functools.cached_property
    @contextlib.contextmanager(lambda: (yield))()
    def value(self):
        warn("look out")
"""


def test_a_warning_under_decorators_points_at_the_caller():
    module = {"__name__": "schedc.inside", "warn": warn}
    exec(INSIDE, module)
    with pytest.warns(schedc.SchedcWarning, match="look out") as caught:
        assert module["Thing"]().value is None
    assert caught[0].filename == __file__
