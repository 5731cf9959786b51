"""What `schedc calibrate` measured, rates and slowdowns, and the JSON file that holds them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from schedc.support import files
from schedc.support.errors import SchedcError, instance, real_number, sequence, whole_number

# How much longer measured ops took than their bytes need, by size and by what else is sent.
#
# A link's bandwidth is the best that it reached. Over TCP a usual message is slower, by a factor
# that does not simply fall with its size: handshakes queue behind data, and two directions take
# turns.


class Slowdown(NamedTuple):
    """Factors on the link time of an array of `bytes`: in the only permute of its round, beside
    other permutes, in a permute that also holds the opposite message, and in XLA's collective."""

    bytes: int
    alone: float
    together: float
    swap: float
    collective: float = 1.0


Curve = tuple[Slowdown, ...]
"""Those of one axis, by ascending size. Empty where none were measured."""


def read_curve(rows: Any) -> Curve:
    curve: list[Slowdown] = []
    for row in sequence("slowdowns", rows):
        if len(row := sequence("a slowdown", row)) != len(Slowdown._fields):
            raise SchedcError(f"a slowdown is [{', '.join(Slowdown._fields)}], not {row!r:.60}")
        nbytes = whole_number("the bytes of a slowdown", row[0], 1)
        factors = [real_number("a slowdown", factor) for factor in row[1:]]
        if min(factors) < 1:
            raise SchedcError(f"a slowdown must be at least 1, not {min(factors)}")
        if curve and curve[-1].bytes >= nbytes:
            raise SchedcError("slowdowns must be listed by ascending bytes")
        curve.append(Slowdown(nbytes, *factors))
    return tuple(curve)


def read_curves(curves: Sequence[Any], dims: Sequence[int]) -> tuple[Curve, ...]:
    """One for each axis, or none at all if each is empty."""
    if len(curves) != len(dims):
        raise SchedcError(f"slowdowns has {len(curves)} lists for {len(dims)} axes; give one each")
    return tuple(map(read_curve, curves)) if any(curves) else ()


def only_swaps(factor: Any) -> Curve:
    """What a stored `swap_slowdown` means."""
    return () if factor is None else read_curve([(1, 1, 1, factor, 1)])


VERSION = 1
_VERSION_KEY = "schedc_profile"


@dataclass(frozen=True)
class AxisRates:
    """`bandwidth` is what a chip can send to one neighbour along the axis, in bytes per second.
    With `one_port`, messages to different neighbours share that, as behind a switch."""

    length: int
    bandwidth: float
    latency: float
    one_port: bool = False
    slowdowns: Curve = ()

    def curve(self, *, switched: bool) -> Curve:
        """The slowdowns for an axis of a topology. Unless that is a switch, they have to say
        that two permutes share the one port."""
        if switched or not self.one_port:
            return self.slowdowns
        return tuple(row._replace(together=2 * row.together) for row in self.slowdowns)


@dataclass(frozen=True)
class Profile:
    """`devices` says in words what was measured. `timings` are written for people, and not read
    back. The rest is as on a `Topology`."""

    devices: str
    axes: Mapping[str, AxisRates]
    collective_overhead: float
    permute_overhead: float
    hbm: float | None
    timings: tuple[dict[str, Any], ...] = ()
    flops: float | None = None

    def along(self, names: Sequence[str], dims: Sequence[int]) -> dict[int, AxisRates]:
        """The rates for each axis of a topology that was measured. A lone axis needs no name."""
        long = [axis for axis, length in enumerate(dims) if length > 1]
        found = {axis: self.axes[name] for axis, name in enumerate(names) if name in self.axes}
        if not found and len(long) == len(self.axes) == 1:
            found = {long[0]: next(iter(self.axes.values()))}
        if not found:
            raise SchedcError(
                f"the profile measured the axes {', '.join(self.axes)}, but the topology has "
                f"{', '.join(names)}; name its axes alike, or run schedc calibrate with -t"
            )
        return found

    def to_json(self) -> str:
        return json.dumps({_VERSION_KEY: VERSION, **asdict(self)}, indent=2) + "\n"


def read_profile(path: files.PathLike) -> Profile:
    text = files.read_text(path)
    try:
        return _profile(json.loads(text))
    except (ValueError, RecursionError) as error:
        problem = f"it is not whole JSON ({error})"
    except KeyError as error:
        problem = f"it lacks {error}"
    except SchedcError as error:
        problem = str(error)
    raise SchedcError(
        f"cannot use {path} as a profile: {problem}; `schedc calibrate -o FILE` writes one"
    )


def _profile(document: Any) -> Profile:
    fields = _object("the file", document)
    version = whole_number("its version", fields[_VERSION_KEY], 1)
    if version > VERSION:
        raise SchedcError(
            f"it has version {version}, and this schedc reads up to {VERSION}, so upgrade schedc "
            "or measure again"
        )
    swaps, listed = only_swaps(fields.get("swap_slowdown")), _object("axes", fields["axes"])
    axes = {name: _rates(name, rates, swaps) for name, rates in listed.items()}
    if not axes:
        raise SchedcError("it measured no axis")
    return Profile(
        str(fields.get("devices", "")),
        axes,
        real_number("collective_overhead", fields["collective_overhead"], zero=True),
        real_number("permute_overhead", fields["permute_overhead"], zero=True),
        None if fields.get("hbm") is None else real_number("hbm", fields["hbm"]),
        flops=None if fields.get("flops") is None else real_number("flops", fields["flops"]),
    )


def _rates(name: str, given: Any, swaps: Curve) -> AxisRates:
    fields = _object(f"axis {name!r}", given)
    return AxisRates(
        whole_number(f"the length of axis {name!r}", fields["length"], 2),
        real_number(f"the bandwidth of axis {name!r}", fields["bandwidth"]),
        real_number(f"the latency of axis {name!r}", fields["latency"], zero=True),
        instance(f"one_port of axis {name!r}", fields.get("one_port", False), bool, "true"),
        read_curve(fields.get("slowdowns", ())) or swaps,
    )


def _object(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SchedcError(f"{what} must be a JSON object, not {value!r:.40}")
    return value
