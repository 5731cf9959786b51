"""A profile in words, with the one timing that it was not fitted to."""

from __future__ import annotations

from schedc.calibration import fit
from schedc.reports.wording import rate, seconds, size, table, times
from schedc.topology.profile import Profile
from schedc.topology.topology import Topology


def summary(profile: Profile, topology: Topology) -> str:
    fixed = (
        f"  A collective costs {seconds(profile.collective_overhead)} and a ppermute "
        f"{seconds(profile.permute_overhead)}. Memory runs at {rate(profile.hbm or 0)}."
    )
    return "\n".join(
        [
            f"Measured on {profile.devices}",
            *_axes(profile, topology.with_profile(profile)),
            fixed,
            "",
            "Mean time on the links, over what the bytes need",
            *_slowdowns(profile),
        ]
    )


def _axes(profile: Profile, measured: Topology) -> list[str]:
    rows = [["axis", "length", "bandwidth", "latency", "", "AllReduce of", "measured", "modelled"]]
    for name, rates in profile.axes.items():
        *_, check = (timing for timing in profile.timings if timing.axis == name)
        modelled = fit.all_reduce(measured, name, check.bytes).seconds
        rows.append(
            [
                *(name, str(rates.length), rate(rates.bandwidth), seconds(rates.latency)),
                "one port" if rates.one_port else "",
                *(size(check.bytes), seconds(check.seconds), seconds(modelled)),
            ]
        )
    return table(rows, "<>>><>>>")


def _slowdowns(profile: Profile) -> list[str]:
    head = ["axis", "size", "one ppermute", "two at once", "a swap", "AllReduce"]
    rows = [
        [name, size(nbytes), *map(times, factors)]
        for name, rates in profile.axes.items()
        for nbytes, *factors in rates.slowdowns
    ]
    return table([head, *rows], "<>>>>>")
