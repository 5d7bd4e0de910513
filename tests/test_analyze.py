import json

import numpy as np
import pytest
import torch
from helpers import build, own, tree
from PIL import Image

from nanodg import Error, analyze
from nanodg.own import dealing
from nanodg.runs import opening


@pytest.mark.parametrize("width", [8, 600])
def test_a_probe_finds_a_planted_signal_and_no_other(width):
    rng = np.random.default_rng(0)
    labels, noise = rng.integers(3, size=300), rng.normal(size=(300, width))
    mean, half, chance = analyze.probe(noise, labels)
    assert abs(mean - 100 / 3) < 10 and half > 0 and chance == pytest.approx(np.bincount(labels).max() / 3)
    assert (
        analyze.probe(
            noise + 3 * np.eye(3)[labels].repeat(width // 4, 1)[:, np.arange(width) % (width // 4 * 3)], labels
        )[0]
        > 95
    )


def test_grad_cam_finds_the_corner_that_holds_the_evidence():
    """Red, in the top right, argues for the winning class; green, in the bottom left, is as bright and does not."""
    model = build("unconditional", 2, dataset="digits").requires_grad_(False)
    for p in model.parameters():
        p.zero_()
    for stage in model.layers:
        stage[0].weight[[0, 1], [0, 1], 2, 2] = 1
    model.fc.weight[0, :49], model.fc.weight[1, 49:98] = 1, 0.5
    x = torch.zeros(1, 3, 28, 28)
    x[0, 0, :8, 20:] = x[0, 1, 20:, :8] = 1
    (heat,) = analyze.grad_cam(model, lambda x: model(x).logits, x)
    assert heat[:6, 22:].min() > 0.99 and heat[10:].max() == heat[:, :18].max() == 0 and "pool" not in vars(model)


@pytest.mark.parametrize(
    "method, flags, more",
    [
        ("conditional", dict(backbone="resnet18", weights="none", domain_net="shared"), {"swap", "projection-z"}),
        ("self-modulated", dict(target="none"), {"swap", "projection-z"}),
        ("context", dict(backbone="digits-dense"), {"swap", "projection-z"}),
        ("embedding", {}, {"swap", "projection-z"}),
        ("ciddg", dict(validation=0, test=0), set()),
        ("wide", {}, set()),
        ("mcd", {}, set()),
        ("sca", dict(anchors=20), set()),
    ],
)
def test_a_run_of_each_script(train, method, flags, more, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        analyze.importlib.util,
        "find_spec",
        lambda name, f=analyze.importlib.util.find_spec: name != "umap" and f(name) or None,
    )
    tree(tmp_path / "set", classes=("$a^", "_b"))
    folder = train(method, **own("set", test=0.4, steps=2) | flags).resolve()
    monkeypatch.chdir(folder)  # it finds the data from anywhere
    analyze.main(["."])
    sees = method != "embedding" and "target" not in flags
    expected = {"probes", "samples", "grad-cam", "projection-features", *more, *["confusion"] * sees}
    assert {path.stem for path in folder.glob("*.png")} == expected | {"curves"}
    assert all(np.asarray(Image.open(folder / f"{name}.png")).std() > 5 for name in expected)
    printed = capsys.readouterr().out
    assert f"{json.loads((folder / 'probes.json').read_text())['features']['class'][0]:.1f} (" in printed
    assert "chance" in printed and ("FiLM 2" in printed) == bool(more)


def test_lending_an_image_its_own_z_changes_nothing():
    model, x = build("conditional", dataset="digits"), torch.rand(2, 3, 28, 28)
    torch.nn.init.normal_(model.films[1].offset.weight)
    out = model(x)
    assert torch.equal(model(x, z=out.z).logits, out.logits) and not torch.equal(
        model(x, z=out.z.flip(0)).logits, out.logits
    )


def test_other_data_is_refused(train, tmp_path):
    folder = train("unconditional", **own(tree(tmp_path / "set")))
    with pytest.raises(Error, match="other classes or domains"):
        analyze.main([str(folder), "--dataset", str(tree(tmp_path / "other", classes="xyz"))])


def test_the_saved_split_holds_when_absolute_paths_have_moved(train, tmp_path, monkeypatch):
    def listed(root):
        lines = [f"{path},{path.parent.name},{path.parent.parent.name}" for path in sorted(root.glob("*/*/*"))]
        (tmp_path / "labels.csv").write_text("\n".join(["path,class,domain", *lines]))

    listed(tree(tmp_path / "here"))
    folder = train("unconditional", **own("labels.csv"))
    listed((tmp_path / "here").rename(tmp_path / "there"))
    found = []
    monkeypatch.setattr(dealing, "split", None)  # a later version's rule may differ
    monkeypatch.setattr(analyze, "analyse", lambda folder, model, splits, device: found.extend(splits.assignments))
    analyze.main([str(folder)])
    assert [side for _, side in found] == list(opening.saved_sides(folder).values())


def test_a_perfect_probe_on_ten_images_has_wilsons_interval():
    labels = np.arange(10) % 2
    assert analyze.probe(labels[:, None] * 1.0, labels) == pytest.approx((100, 27.75, 50), abs=0.01)
