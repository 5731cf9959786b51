"""What the verifier answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

LISTED = 12
"""The most obligations that a verdict's text names."""


@dataclass(frozen=True)
class Obligation:
    """A claim that z3 proved, and an SMT-LIB script that is unsatisfiable just if it holds."""

    claim: str
    smtlib: str = field(repr=False)


@dataclass(frozen=True)
class Counterexample:
    """Where a schedule goes wrong.

    `kind` is "wrong result", "unwritten scratch", "race", "missing link", "order", "codec",
    "residual", "replicas" or "ill-formed", and for a kernel also "deadlock" or "semaphore".
    `source` is the file and line of a function's fault.
    `element` counts in the flattened output of `spec`,
    or for a race in the buffer. `missing` and `repeated` list the chips whose contribution does
    not arrive, or arrives too often. `round` counts from 1, and `link` is a sender and a receiver.
    Where a send is missing, `stops_at` is the chip on which the data has rested since `round`.
    """

    kind: str
    message: str
    chip: int | None = None
    element: int | None = None
    spec: int = 0
    missing: list[int] = field(default_factory=list, hash=False)
    repeated: list[int] = field(default_factory=list, hash=False)
    round: int | None = None
    link: tuple[int, int] | None = None
    _make_inputs: Callable[[], Any] | None = field(default=None, repr=False, compare=False)
    stops_at: int | None = None
    source: str | None = None

    @cached_property
    def inputs(self) -> Any:
        """Inputs on which `run` is wrong. None if one step in numpy cannot show the fault."""
        return self._make_inputs() if self._make_inputs else None

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class Verdict:
    """True only when proved.

    `identical` says that replicas are proved equal bit for bit; it is None if there are none.
    `approximate` says that the result is the exact one less compression errors.
    `seconds` is the modelled time of a function that was proved on a topology.
    """

    status: Literal["proved", "refuted", "unknown"]
    identical: bool | None = None
    counterexample: Counterexample | Any = None
    """None unless it is refuted. The type says `Any` for that, which spares callers a check."""
    approximate: bool = False
    notes: tuple[str, ...] = ()
    obligations: tuple[Obligation, ...] = field(default=(), repr=False)
    seconds: float | None = None

    def __bool__(self) -> bool:
        return self.status == "proved"

    def smtlib(self) -> str:
        """One script for another solver, in which every `check-sat` must answer `unsat`."""
        return "(reset)\n".join(obligation.smtlib for obligation in self.obligations)

    def __str__(self) -> str:
        if self.counterexample:
            return f"refuted, {self.counterexample}"
        lines = [f"{self.status}: " + "\n  ".join(self.notes)]
        if self.seconds is not None:
            lines.append(f"  modelled time: {self.seconds * 1e6:,.1f} us")
        if self and self.obligations:
            lines.append(f"  z3 discharged {len(self.obligations)} obligations:")
            lines += [f"  - {obligation.claim}" for obligation in self.obligations[:LISTED]]
            if len(self.obligations) > LISTED:
                lines.append(f"  - and {len(self.obligations) - LISTED} more")
        return "\n".join(lines)


class RefutedError(Exception):
    """Ends a proof with a counterexample."""

    def __init__(self, counterexample: Counterexample) -> None:
        super().__init__(str(counterexample))
        self.counterexample = counterexample


class UndecidedError(Exception):
    """Ends a proof without an answer. The message says why."""


def decided(prove: Callable[[], Verdict], unproved: Verdict) -> Verdict:
    """Carry out a proof. If it ends early, the verdict is `unproved` with the reason."""
    try:
        return prove()
    except RefutedError as refuted:
        return replace(unproved, status="refuted", counterexample=refuted.counterexample)
    except UndecidedError as undecided:
        return replace(unproved, notes=(str(undecided),))
    except RecursionError:
        return replace(unproved, notes=("ops are nested too deeply for Python to follow",))
