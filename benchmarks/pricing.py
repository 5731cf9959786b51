"""How long `schedc price` takes on a large program, and how much memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yardstick

from schedc.support import limits

COLLECTIVES, TARGET_YARDSTICKS, TARGET_BYTES = 5000, 30, 2**30
FUSIONS = 16
"""For each collective. With those, there are 10 kB of text to a collective."""
TILED = "{1,0:T(8,128)(2,1)}"
CONFIG = json.dumps({"window_config": {"bounds": ["128"] * 24}, "flag_configs": []}).replace(
    " ", ""
)
GROUPS = (
    "[4,16]<=[64]",
    "mesh['axis_0'=16,'axis_1'=4], device_ids=([4,16]T(1,0)) {'axis_1'}",
    "{{" + ",".join(map(str, range(64))) + "}}",
)


def collective(number):
    """Each has a size of its own, so that none is priced by looking up another."""
    shape, groups = f"bf16[{64 * (number + 1)},128]{TILED}", GROUPS[number % 3]
    opcode = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", None)[number % 5]
    if opcode is None:
        pairs = ",".join(f"{{{i},{(i + number % 63 + 1) % 64}}}" for i in range(64))
        return f"{shape} collective-permute(%x), channel_id=1, source_target_pairs={{{pairs}}}"
    adds = ", to_apply=%sum" if "reduce" in opcode else ""
    flags = f"channel_id=1, use_global_device_ids=true{adds}"
    return f"{shape} {opcode}(%x), replica_groups={groups}, {flags}"


def layer(number):
    """A loop of 6 trips with 10 collectives, as computations and a line of the entry."""
    array, carried = f"bf16[2048,128]{TILED}", "(s32[], bf16[2048,128])"
    source = f'source_file="model.py" source_line={number}'
    labels = f'metadata={{op_name="jit(step)/layer{number}/dot_general" {source}}}'
    counter = [f"%p = {carried} parameter(0)", "%i = s32[] get-tuple-element(%p), index=0"]
    body = [*counter, f"%x = {array} get-tuple-element(%p), index=1"]
    found = {}
    for k in range(10 * FUSIONS):
        root = f"ROOT %y = {array} tanh(%p), {labels}"
        found[f"fused.{number}.{k}"] = [f"%p = {array} parameter(0)", root]
        call = f"fusion(%x), kind=kLoop, calls=%fused.{number}.{k}"
        body.append(f"%fusion.{k} = {array} {call}, {labels}, backend_config={CONFIG}")
    body += [f"%op.{k} = {collective(k)}, {labels}" for k in range(10 * number, 10 * number + 10)]
    body += ["%one = s32[] constant(1)", "%j = s32[] add(%i, %one)"]
    found[f"body.{number}"] = [*body, f"ROOT %r = {carried} tuple(%j, %x)"]
    test = "ROOT %t = pred[] compare(%i, %n), direction=LT"
    found[f"test.{number}"] = [*counter, "%n = s32[] constant(6)", test]
    loop = f"while(%first), condition=%test.{number}, body=%body.{number}"
    return found, f"%while.{number} = {carried} {loop}"


def program(collectives):
    found = {"sum": ["%a = bf16[] parameter(0)", "ROOT %c = bf16[] add(%a, %a)"]}
    entry = ["%x = bf16[2048,128] parameter(0)", "%zero = s32[] constant(0)"]
    entry.append("%first = (s32[], bf16[2048,128]) tuple(%zero, %x)")
    for computations, line in map(layer, range(collectives // 10)):
        found |= computations
        entry.append(line)
    titled = {f"%{name}": lines for name, lines in found.items()} | {"ENTRY %main": entry}
    blocks = ("\n  ".join([f"{name} {{", *lines]) + "\n}" for name, lines in titled.items())
    return "\n\n".join(["HloModule jit_step, is_scheduled=true, num_partitions=64", *blocks])


def measured(*arguments):
    """The output, seconds and peak bytes of a fresh Python."""
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **pipes) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return output.decode(), time.perf_counter() - began, usage.ru_maxrss * 1024


def call(path):
    """Print the seconds of `schedc.price` alone, once its imports are done."""
    import schedc

    schedc.price(program(10), "v5p:4x4x4")
    began = time.perf_counter()
    schedc.price(path, "v5p:4x4x4")
    print(time.perf_counter() - began)


def main():
    unit = yardstick.seconds()
    print(
        "## Pricing a program\n\nMeasured on generated HLO for v5p 4x4x4: loops of fusions and "
        "collectives of five kinds, no two of one size. The call is `schedc.price` alone. The "
        "command is a fresh process with `--json`, which also imports JAX, plans schedc's offers "
        "and ranks the assignments; the first row shows what that takes for any file. "
        f"The yardstick took {unit:.2f} s. The targets at 50 MB are {TARGET_YARDSTICKS} "
        "yardsticks and 1 GiB.\n\n"
        "| MB | collectives | call, s | yardsticks | command, s | yardsticks | peak MiB |\n"
        + "|--:" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "step.hlo")
        command = "-m", "schedc", "price", path, "-t", "v5p:4x4x4", "--json"
        for count in 10, COLLECTIVES // 10, COLLECTIVES:
            megabytes = path.write_text(program(count)) / 1e6
            alone = float(measured(__file__, path)[0])
            output, seconds, peak = measured(*command)
            if [c["count"] for c in json.loads(output)["collectives"]] != [6] * count:
                sys.exit("the collectives or their counts are wrong")
            missed = seconds > TARGET_YARDSTICKS * unit or peak > TARGET_BYTES
            print(
                f"| {megabytes:.1f} | {count:,} | {alone:.2f} | {alone / unit:.2f} | {seconds:.1f} "
                f"| {seconds / unit:.1f} | {peak / 2**20:.0f}{' (missed)' if missed else ''} |"
            )
        os.truncate(path, limits.FILE_BYTES + 1)
        output, seconds, _ = measured(*command)
    if "past the limit" not in output:
        sys.exit("a file past the limit was not refused")
    print(f"\nA file of over {limits.FILE_BYTES // 2**20} MiB is refused in {seconds:.1f} s.")


if __name__ == "__main__":
    call(sys.argv[1]) if sys.argv[1:] else main()
