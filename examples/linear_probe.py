"""A linear probe: the last layer alone learns, on a backbone's frozen features. It is the simplest method file.

python examples/linear_probe.py --dataset pacs --preset frozen
"""

import torch.nn.functional as F

from nanodg import networks, runner, settings

METHODS = ("linear-probe",)
Settings = settings.Shared
preset = settings.preset  # the recipe that every method shares


def build(s: Settings, classes: int, domains: int) -> networks.Network:
    return networks.without_new_layers(s, classes)


def train(run: runner.Run[Settings]) -> None:
    s = run.settings
    model = run.setup(build(s, run.classes, run.domains))
    optimiser = run.optimiser(model.get_submodule(model.last_layer_name).parameters())
    for x, y, _ in run:
        loss = F.cross_entropy(model(x).logits, y, label_smoothing=s.label_smoothing)
        run.step(loss, optimiser)


if __name__ == "__main__":
    runner.main(__name__)
