"""Reports as plain data, for `--json`. Times are in seconds and sizes in bytes."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from schedc.cost.estimate import Estimate
from schedc.ir.module import Module
from schedc.reports.advice import Advice
from schedc.reports.subject import Subject, phases
from schedc.reports.wording import switch_count
from schedc.topology.topology import Topology
from schedc.verifier import Verdict

_FAULT = "kind", "message", "source", "chip", "element", "spec", "missing", "repeated"
_COST = "seconds", "memory_seconds", "lower_bound", "rounds", "bytes_per_chip"


def fields(item: object, *names: str) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


def explanation(subject: Subject) -> dict[str, Any]:
    advice = subject.advice
    own = advice and advice.shown[subject.module.backend != "pallas"].estimate
    return {
        **request(subject.module),
        "verdict": verdict(subject.verdict),
        "phases": [asdict(phase) for phase in phases(subject.module)],
        "cost": None if subject.unpriced else fields(subject.cost, *_COST),
        "parts": None if subject.unpriced else subject.cost._parts,
        "unpriced": subject.unpriced,
        "bound": subject.bound and {**asdict(subject.bound), "ratio": subject.ratio},
        "runners_up": [asdict(candidate) for candidate in subject.runners_up],
        "payoff": _payoff(subject),
        "estimate": own and _estimate(own),
        "backends": advice and backends(advice),
    }


def fused(module: Module, judged: Verdict, estimates: dict[str, Estimate]) -> dict[str, Any]:
    return {
        **request(module),
        "verdict": verdict(judged),
        "tiling": module.tiling and asdict(module.tiling),
        "backends": {name: asdict(estimate) for name, estimate in estimates.items()},
    }


def backends(advice: Advice) -> dict[str, Any]:
    rows = {o.backend: {**_estimate(o.estimate), "about": o.about} for o in advice.shown}
    return {**rows, "use": advice.use, "compress": advice.pays, "advice": str(advice)}


def _payoff(subject: Subject) -> dict[str, Any] | None:
    advice, sent = subject.advice, subject.sent
    if not (advice and advice.dense and sent and (dense := subject.best_dense)):
        return None
    best = subject.best or subject
    return {
        "pays": advice.pays,
        "seconds": advice.compressed.seconds,
        "backend": advice.compressed.backend,
        "bytes_per_chip": subject.cost.bytes_per_chip,
        "dense_seconds": advice.dense.seconds,
        "dense_backend": advice.dense.backend,
        "dense_algorithm": dense.module.algorithm,
        "dense_bytes_per_chip": dense.cost.bytes_per_chip,
        "best_algorithm": best.module.algorithm,
        "best_seconds": best.cost.seconds,
        "along": sent._asdict() if sent.axes else None,
    }


def _estimate(estimate: Estimate | None) -> dict[str, Any]:
    names = "seconds", "hbm_bytes", "limited_by", "busy"
    return {name: estimate and getattr(estimate, name) for name in names}


def request(module: Module) -> dict[str, Any]:
    compression = module.compression
    return {
        "specs": [{"collective": spec.kind, **asdict(spec)} for spec in module.specs],
        "topology": topology(module.topology),
        "algorithm": module.algorithm,
        "backend": module.backend,
        "compression": compression and {**vars(compression), "codec": str(compression.codec)},
    }


def topology(topology: Topology) -> dict[str, Any]:
    return {
        "name": str(topology),
        "chips": len(topology.chips),
        "links": len(topology.links),
        "dims": topology.dims,
        "axes": topology.names,
        "wrap": topology.wrap,
        "joins": [topology.join(name) for name in topology.names],
        "switches": switch_count(topology),
        "failed_chips": topology.failed_chips,
        "failed_links": topology.failed_links,
    }


def verdict(verdict: Verdict) -> dict[str, Any]:
    fault = verdict.counterexample
    return {
        **fields(verdict, "status", "identical", "approximate", "notes"),
        "counterexample": fault and fields(fault, *_FAULT, "round", "link", "stops_at"),
    }
