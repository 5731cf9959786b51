"""Proves schedules with z3. It reads the IR alone, and believes no name, hint or pass."""

from schedc.verifier.proof import verify
from schedc.verifier.verdict import Counterexample, Obligation, Verdict

__all__ = ["Counterexample", "Obligation", "Verdict", "verify"]
