"""The cost model beside the TPU timings that others have published."""

import schedc
from schedc import AllGather, Topology

SEVEN_X = {256: 21.9, 1024: 48.7, 4096: 155.4, 16384: 576.0, 65536: 2252.0}
"""Microseconds by KiB of shard, from Google's accelerator-microbenchmarks."""


def modelled(name: str, shard_bytes: int, axes: tuple[str, ...] | None = None) -> float:
    """The microseconds of an AllGather."""
    spec = AllGather((shard_bytes // 2,), "bfloat16", axes=axes)
    return schedc.compile(spec, Topology.tpu(name)).cost.seconds * 1e6


def cases() -> list[tuple[str, float, float]]:
    """A title, and the published and modelled microseconds."""
    line = "v5e 8x4, along the unwrapped axis of 4"
    rows = [
        (f"{line}, result bf16[{a}, {b}]", published, modelled("v5e:8x4", a * b // 2, ("y",)))
        for a, b, published in ((2048, 8192, 680.0), (256, 256, 8.0))
    ]
    shard = 10_000_000 // 16
    published = 15 * shard / (2 * 0.95 * 45e9) * 1e6
    ring = modelled("v5e:16x16", shard, ("x",))
    rows.append(("v5e ring of 16, result 10 MB, at 95% of 45 GB/s per link", published, ring))
    for kib, published in SEVEN_X.items():
        title = f"tpu7x 2x2x1, groups of 4, shards of {kib:,} KiB"
        rows.append((title, published, modelled("tpu7x:2x2x1", 2 * kib * 1024)))
    return rows


def main() -> None:
    print("## The cost model against published timings\n")
    print(
        'AllGather times that others measured on TPUs: v5e from "How To Scale Your Model", tpu7x '
        "from Google's accelerator-microbenchmarks. We found none for AllReduce. The model prices "
        "`auto`'s schedule with the presets' rates and `overhead=0`. A tpu7x chip is two devices, "
        "and the model assumes that two groups, with one device of each chip, share the links; one "
        "group alone would take about half as long.\n"
    )
    print("| case | published µs | modelled µs | difference | modelled / published |")
    print("|---|--:|--:|--:|--:|")
    for title, published, model in cases():
        figures = f"{published:.1f} | {model:.1f} | {published - model:.1f}"
        print(f"| {title} | {figures} | {model / published:.2f} |")


if __name__ == "__main__":
    main()
