"""What compression costs in accuracy: examples/digits.py with every kind of codec."""

import runpy
from pathlib import Path

SEEDS = 5
LEAST_ACCURACY = 96.5
MOST_LOSS = {
    "int8": 1.1,
    "qsgd": 1.1,
    "terngrad": 1.1,
    "sign": 1.1,
    "topk(fraction=0.01)": 1.1,
    "topk(fraction=0.001)": 1.2,
    "powersgd(rank=2)": 1.1,
    "local8": 1.1,
}
"""The target for each method's training loss, as a multiple of dense."""


def main():
    train = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "digits.py"))["train"]
    print("## Training with compression\n")
    print(
        "Measured with `examples/digits.py` on 8 virtual CPU devices: a 64-64-10 network on "
        f"scikit-learn's digits, 600 steps of SGD through `schedc.optax`, means of {SEEDS} seeds. "
        "`local8` is local SGD that averages every 8 steps.\n"
    )
    print("| method | test accuracy % | training loss | loss / dense | target |")
    print("|---|---|---|---|---|")
    accuracy, dense = train("dense", SEEDS)
    print(f"| dense | {accuracy:.1f} | {dense:.4f} | 1 | |")
    for method, most in MOST_LOSS.items():
        accuracy, loss = train(method, SEEDS)
        met = accuracy >= LEAST_ACCURACY and loss <= most * dense
        target = f"at least {LEAST_ACCURACY}%, at most {most}{'' if met else ' (missed)'}"
        print(f"| `{method}` | {accuracy:.1f} | {loss:.4f} | {loss / dense:.3f} | {target} |")


if __name__ == "__main__":
    main()
