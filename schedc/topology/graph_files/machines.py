"""Descriptions of machines: astra-sim's network file, and the matrix of `nvidia-smi topo -m`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from schedc.support.errors import SchedcError, unknown, warn
from schedc.topology import presets
from schedc.topology.listing import Link, Listing
from schedc.topology.presets import Preset
from schedc.topology.rates import quantity
from schedc.topology.wiring import Join

ASTRA_SIGN = re.compile(r"(?im)^[^\S\n]*(?:npus_count[^\S\n]*:|topology[^\S\n]*:[^\S\n]*\[)")
_KEYS = "topology", "npus_count", "bandwidth", "latency"
_JOINS: dict[str, Join] = {"ring": "neighbours", "fullyconnected": "all", "switch": "switch"}


def read_astra(text: str, rates: Mapping[str, float]) -> Preset:
    kinds, counts, bandwidths, latencies = _columns(text)
    for kind in kinds:
        if kind.lower() not in _JOINS:
            raise unknown("topology", kind, ("Ring", "FullyConnected", "Switch"))
    if not all(re.fullmatch(r"[0-9]{1,9}", count) for count in counts):
        raise SchedcError(f"npus_count must be whole numbers, not {', '.join(counts):.80}")
    for name in rates:
        warn(f"an astra-sim file states each axis's {name}, so the one given is not used")
    joins = tuple(_JOINS[kind.lower()] for kind in kinds)
    keywords = {
        "bandwidth": [quantity("bandwidth", value, "GB/s")[0] for value in bandwidths],
        "latency": [
            quantity("latency", value, "ns")[0] * (2 if join == "switch" else 1)  # In and out.
            for value, join in zip(latencies, joins, strict=True)
        ],
    }
    return Preset(tuple(map(int, counts)), keywords, joins)


def _columns(text: str) -> list[list[str]]:
    try:
        import yaml
    except ImportError:
        raise SchedcError("reading astra-sim's YAML needs PyYAML; pip install pyyaml") from None
    try:
        data = yaml.load(re.sub(r"[^\S\n]", " ", text), yaml.BaseLoader)  # It makes only text.
    except (yaml.YAMLError, RecursionError) as error:  # It shows the line, with a caret.
        raise SchedcError(f"malformed YAML: {error}") from None
    fields = {key.lower(): value for key, value in data.items()} if isinstance(data, dict) else {}
    columns = []
    for key in _KEYS:
        values = [fields[key]] if isinstance(fields.get(key), str) else fields.get(key)
        if not (isinstance(values, list) and values and all(isinstance(v, str) for v in values)):
            raise SchedcError(
                f"astra-sim's network file needs a list {key}, with a value for each axis"
            )
        columns.append(values)
        if len(values) != len(columns[0]):
            raise SchedcError(f"{key} has {len(values)} values, but topology has {len(columns[0])}")
    return columns


NVIDIA_SMI_SIGN = re.compile(
    r"(?im)^\W{0,40}GPU0[^\w\n]+X\b(?:[^\w\n]+[A-Z]|[^\w\n]+\d+-\d)"
    r"|GPU0[^\w\n]+GPU1\b.{0,2000}CPU Affinity"
)
MOST_NVLINKS = 18
"""No GPU has more. If its row adds up to more, each cell shows the same port to a switch."""
PCIE = 25e9  # An assumption: about what PCIe 4.0 x16 carries.
_CELL = re.compile(r"X|NV[1-9]\d?|SYS|SOC|NODE|PHB|PXB|PIX")


def read_nvidia_smi(text: str, rates: Mapping[str, float]) -> Listing | Preset:
    """The user's `bandwidth` is that of one NVLink, or of a PCIe port if there are no NVLinks."""
    from scipy.sparse.csgraph import connected_components

    lanes = np.array([[int(c[2:]) if c.startswith("NV") else 0 for c in r] for r in _matrix(text)])
    count, latency = len(lanes), rates.get("latency", presets.BOX_SECONDS)
    nvlink = rates.get("bandwidth", presets.NVLINK)
    if "bandwidth" not in rates and MOST_NVLINKS in (lanes[0].sum(), *lanes.flat):
        warn(
            f"nvidia-smi does not show an NVLink's rate, so the {nvlink / 1e9:g} GB/s of an H100 "
            "is assumed; for a B200 pass --bandwidth 50GB/s, or bandwidth=50e9"
        )
    islands, island_of = connected_components(lanes)
    links: list[Link] = []
    switches: list[tuple[list[int], float]] = []
    for island in range(islands):
        members = np.flatnonzero(island_of == island).tolist()
        widths = {(a, b): lanes.item(a, b) for a, b in combinations(members, 2)}
        widest = max(widths.values(), default=0)
        if set(widths.values()) != {widest} or widest * (len(members) - 1) <= MOST_NVLINKS:
            links += [_wire(a, f"GPU{b}", n * nvlink, latency) for (a, b), n in widths.items() if n]
        elif islands > 1:
            switches.append((members, widest * nvlink))
        else:
            keywords = {"names": "gpu", "bandwidth": widest * nvlink, "latency": latency}
            return Preset((count,), keywords, ("switch",))
    if islands > 1:
        if lanes.any() or "bandwidth" not in rates:
            warn(
                "some GPUs reach each other only over PCIe, whose rate nvidia-smi does not show; "
                f"it is modelled as one switch with ports of {PCIE / 1e9:g} GB/s"
            )
        switches.append(([*range(count)], PCIE if lanes.any() else rates.get("bandwidth", PCIE)))
    nodes = {f"GPU{gpu}": {"switch": False} for gpu in range(count)}
    for members, port in switches:
        nodes[switch := f"switch{len(nodes)}"] = {"switch": True}
        links += [_wire(gpu, switch, port, latency / 2) for gpu in members]
    return Listing(nodes, links)


def _wire(gpu: int, other: str, bandwidth: float, latency: float) -> Link:
    return Link(
        f"GPU{gpu}", f"GPU{gpu}", other, False, {"bandwidth": bandwidth, "latency": latency}
    )


def _matrix(text: str) -> list[list[str]]:
    """The cells between GPUs. Those for network cards and processors are left out."""
    rows: list[tuple[int, list[str]]] = []
    columns = 0
    for number, line in enumerate(text.upper().split("\n"), 1):
        name, *cells = re.findall(r'[^\s,;|"]+', line) or [""]
        if "GPU1" in cells:
            columns = max(columns, 1 + sum(bool(re.fullmatch(r"GPU[1-9]\d*", c)) for c in cells))
        elif re.fullmatch(r"GPU\d+", name) and cells[:1] != ["CPU"] and "AFFINITY" not in cells:
            if name != f"GPU{len(rows)}":
                raise SchedcError(
                    f"line {number}: expected the row of GPU{len(rows)}, not of {name[:20]}; "
                    "give the whole output of one `nvidia-smi topo -m`"
                )
            rows.append((number, cells))
    if len(rows) < max(columns, 1):
        raise SchedcError(f"the matrix has {columns} GPUs but {len(rows)} rows; is it cut short?")
    matrix = [cells[: len(rows)] for _, cells in rows]
    for gpu, ((number, _), row) in enumerate(zip(rows, matrix, strict=True)):
        if len(row) < len(rows) or not all(map(_CELL.fullmatch, row)) or row[gpu] != "X":
            raise SchedcError(
                f"line {number}: expected {len(rows)} cells such as NV2 or SYS, with X for "
                f"GPU{gpu} itself, but found {' '.join(row)[:80]!r}; keep each row on one line"
            )
        for other in range(gpu):
            if row[other] != matrix[other][gpu]:
                raise SchedcError(
                    f"line {number}: GPU{gpu} has {row[other]} to GPU{other}, which has "
                    f"{matrix[other][gpu]} back; the two must agree"
                )
    return matrix
