"""Do compiled kernels give the losses of eager ones? It trains each kind of loop both ways, in one process.

    python benchmarks/compiled.py

On a CPU, compiling needs a C++ compiler.
"""

import tempfile
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from nanodg import Error, console, runner
from nanodg.reports import tables
from nanodg.runs import opening, reading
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
SHORT |= dict(precision="float32", steps=STEPS, evaluations=STEPS, validation=0, oracle=False, augment=["none"])
TOLERANCE = 1e-3


def train(flags: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each step's loss, and the last weights."""
    (folder,) = runner.train(**flags)
    losses = [row.get("task") or row["loss"] for row in reading.read_log(folder)]
    weights = [p.detach().flatten() for p in opening.load(folder).model.parameters()]
    return torch.tensor(losses), torch.cat(weights)


def compare(flags: dict[str, Any]) -> tuple[int, float, float]:
    """The number of compiled graphs, and the relative differences in the losses and in the change of the weights.

    A few steps hardly move the loss, so a wrong gradient would show only in the weights.
    """
    _, start = train(flags | {"compile": "off", "lr": 0})
    eager_losses, eager = train(flags | {"compile": "off"})
    counters.clear()
    losses, compiled = train(flags | {"compile": "on"})
    in_losses = (losses / eager_losses - 1).abs().max()
    in_weights = (compiled - eager).norm() / (eager - start).norm()
    return counters["stats"]["unique_graphs"], float(in_losses), float(in_weights)


def main() -> None:
    parser = console.parser(__doc__)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    rows = [["loop", "graphs", "difference in the losses", "in the change of the weights"]]
    failed = []
    for name, loop in LOOPS.items():
        with tempfile.TemporaryDirectory() as scratch, console.quiet():
            graphs, in_losses, in_weights = compare(SHORT | loop | dict(device=args.device, out=scratch, fresh=True))
        rows.append([name, str(graphs), f"{in_losses:.0e}", f"{in_weights:.0e}"])
        if not (graphs > 0 and in_losses < TOLERANCE and in_weights < TOLERANCE):
            failed.append(name)
    print(f"{devices.describe(devices.pick(args.device))}; torch {torch.__version__}; {STEPS} steps\n")
    print(tables.grid(rows))
    if failed:
        raise Error(f"not compiled, or other results than eager kernels give: {'; '.join(failed)}; give --compile off")


if __name__ == "__main__":
    with console.command():
        main()
