"""`schedc calibrate`."""

from __future__ import annotations

import click

from schedc.cli import inputs, options, terminal
from schedc.cli.options import Given, option
from schedc.cli.terminal import complain
from schedc.support.errors import SchedcError

MOST_BYTES, MOST_BYTES_ON_CPU, LEAST_BYTES = 2**26, 2**24, 2**10
_many = options.section("In many processes; start it once in each", into="group")


@click.command("calibrate", cls=options.Command)
@option("-o", "--output", required=True, metavar="FILE", help="The profile, as JSON.")
@option("--max-size", type=options.size, help="The largest message: 64MiB, or 16MiB on CPUs.")
@_many("--coordinator", envvar="JAX_COORDINATOR_ADDRESS", metavar="HOST:PORT", help="Process 0's.")
@_many("--processes", type=int, envvar="JAX_NUM_PROCESSES", metavar="N", help="How many there are.")
@_many("--process-id", type=int, envvar="JAX_PROCESS_ID", metavar="I", help="This one's, from 0.")
@inputs.with_topology("The axes to measure along; by default, those of the devices", required=False)
def command(output: str, max_size: int | None, group: Given, wiring: Given) -> None:
    """Measure the devices at hand, and write a profile for --profile."""
    terminal.check([output], [], wiring)
    if max_size is not None and not LEAST_BYTES <= max_size <= 2**30:
        raise SchedcError(f"--max-size must be from 1KiB to 1GiB, not {max_size:,} bytes")
    if 0 < len(group) < 3:
        raise SchedcError("--coordinator, --processes and --process-id go together; give all three")
    wanted = inputs.topology_of(wiring) if wiring else None
    # These import jax, which `schedc --help` starts without.
    from schedc import calibration

    if group:
        calibration.join(**group, progress=complain)
    topology, mesh = calibration.find(wanted)
    complain(f"measuring {calibration.described([*mesh.devices.flat])}")
    if calibration.are_virtual(mesh):
        complain("warning: these devices share one CPU, so the profile describes no network")
    usual = MOST_BYTES_ON_CPU if mesh.devices.flat[0].platform == "cpu" else MOST_BYTES
    profile = calibration.measure(topology, mesh, max_size or usual, complain)
    terminal.deliver(lambda: calibration.summary(profile, topology), {output: profile.to_json})
