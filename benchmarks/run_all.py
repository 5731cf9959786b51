"""Run the benchmarks, or the named ones. docs/benchmarks.md has the main figures of each."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
LIBRARIES = {"run_all", "slow_link", "yardstick"}
ONLY_BY_NAME = {"gpu", "price_check", "real_kernels", "tpu_check", "tpu_kernels", "tpu_training"}
"""These need a GPU, or an environment that `make tpu-check` or `make real-kernels` sets up."""


def main(wanted: list[str]) -> None:
    known = {path.stem for path in HERE.glob("*.py")} - LIBRARIES
    if unknown := set(wanted) - known:
        sys.exit(f"no benchmark {', '.join(sorted(unknown))}; there are {', '.join(sorted(known))}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpy", "z3-solver"))
    machine = f"{os.cpu_count()} {platform.machine()} cores"
    print(f"{machine}, Python {platform.python_version()}, {packages}")
    uncached = os.environ | {"SCHEDC_CACHE_DIR": ""}
    for name in wanted or sorted(known - ONLY_BY_NAME):
        print(f"\nrunning {name}", flush=True)
        if subprocess.run([sys.executable, HERE / f"{name}.py"], env=uncached).returncode:
            sys.exit(f"{name} failed")


if __name__ == "__main__":
    main(sys.argv[1:])
