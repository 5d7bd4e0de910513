"""Do compiled kernels give the losses of eager ones? It trains each kind of loop both ways, in one process.

    python benchmarks/compiled.py

On a CPU, compiling needs a C++ compiler.
"""

import tempfile
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters

from nanodg import Error, console, runner
from nanodg.reports import tables
from nanodg.runs import opening
from nanodg.training import devices

LOOPS: dict[str, dict[str, Any]] = {
    "a plain classifier": dict(method="unconditional"),
    "FiLM": dict(method="conditional"),
    "a reversed gradient": dict(method="ciddg", discriminator_steps=0),
    "an adversary that takes turns": dict(method="ciddg"),
    "a penalty over the domains": dict(method="irm"),
    "adaptation, with several updates a batch": dict(method="mcd"),
}
STEPS = 10
# Adam would magnify the rounding of a gradient that is nearly 0, and so would a long run.
SHORT = dict(dataset="rotated-digits", target="90", backbone="digits-small", optimiser="sgd", lr=0.01)
SHORT |= dict(precision="float32", steps=STEPS, evaluations=STEPS, oracle=False, augment=["none"])
TOLERANCE = 1e-3  # the log has five digits


def losses(flags: dict[str, Any]) -> list[float]:
    """Each step's task loss, and the validation loss after it."""
    (folder,) = runner.train(**flags)
    return [
        row[name] for row in opening.read_log(folder) for name in ("loss", "task", "validation_loss") if name in row
    ]


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    console.be_quiet()
    rows = [["loop", "graphs", "largest relative difference"]]
    failed = []
    for name, loop in LOOPS.items():
        with tempfile.TemporaryDirectory() as scratch:
            flags = SHORT | loop | dict(device=args.device, out=scratch, fresh=True)
            eager = np.array(losses(flags | {"compile": "off"}))
            counters.clear()
            compiled = np.array(losses(flags | {"compile": "on"}))
        graphs = counters["stats"]["unique_graphs"]
        difference = np.abs(compiled / eager - 1).max()
        rows.append([name, str(graphs), f"{difference:.0e}"])
        if graphs == 0 or not difference < TOLERANCE:
            failed.append(name)
    print(f"{devices.describe(devices.pick(args.device))}; torch {torch.__version__}; {STEPS} steps\n")
    print(tables.grid(rows))
    if failed:
        raise Error(f"not compiled, or other losses than eager kernels give: {'; '.join(failed)}; give --compile off")


if __name__ == "__main__":
    with console.command():
        main()
