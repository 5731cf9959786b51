"""Reading schedules. It runs no code and proves nothing: `verify` does that."""

from __future__ import annotations

from schedc.ir import files, parser
from schedc.ir.errors import SchedcError
from schedc.ir.specs import Spec
from schedc.ir.topology import Topology
from schedc.schedule import Schedule


def parse(text: str) -> Schedule:
    """The schedule that `str` made this text of."""
    return Schedule(parser.parse(text))


def load(
    path: files.PathLike, *, spec: Spec | None = None, topology: Topology | None = None
) -> Schedule:
    """Read a `.sched` file or MSCCL XML.

    XML says nothing of types or links, so it is read as one float32 per chunk on a fully
    connected topology, unless `spec` or `topology` is given.
    """
    text = files.read_text(path)
    if files.as_path(path).suffix.lower() == ".xml" or text.lstrip().startswith("<"):
        from schedc.backends.msccl import read

        return Schedule(read(text, spec, topology))
    if spec is not None or topology is not None:
        raise SchedcError(f"{path} states its own spec and topology; those arguments are for XML")
    return parse(text)
