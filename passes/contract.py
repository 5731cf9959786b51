"""What a pass needs of a module, and what it gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from schedc.ir.check import Level, require_level
from schedc.ir.module import Module

Options = ParamSpec("Options")
Pass = Callable[Concatenate[Module, Options], Module]


def contract(
    *, needs: Level, gives: Level | None = None
) -> Callable[[Pass[Options]], Pass[Options]]:
    """Make a pass refuse a module below `needs`, and hold its result to `gives`, or else `needs`.

    What is already past a pass goes through it unchanged.
    """

    def decorate(function: Pass[Options]) -> Pass[Options]:
        @functools.wraps(function)
        def checked(module: Module, /, *args: Options.args, **kwargs: Options.kwargs) -> Module:
            require_level(module, needs, f"pass {function.__name__} cannot take this module; ")
            result = function(module, *args, **kwargs)
            require_level(result, gives or needs, f"pass {function.__name__} did not do its job; ")
            return result

        return checked

    return decorate
