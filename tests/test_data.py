import gzip

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from helpers import load, resolve, tree
from scipy import ndimage

from nanodg import Error, data, settings
from nanodg.datasets import mnist
from nanodg.training import augment, batches, loading, sampling

CPU = torch.device("cpu")


def test_monteiros_transformations():
    torch.manual_seed(0)
    x = torch.rand(1, 1, 28, 28)
    image, taps = x[0, 0].numpy(), np.exp(-(np.arange(-3, 5) ** 2) / 2)
    kernel, padded = np.outer(taps, taps) / taps.sum() ** 2, np.pad(image, (3, 4), "reflect")
    blurred = [[(padded[i : i + 8, j : j + 8] * kernel).sum() for j in range(28)] for i in range(28)]
    rotated = ndimage.rotate(image, 60, reshape=False, order=0, mode="grid-constant")
    expected = {"blurred": blurred, "rotated": rotated, "inverted": 1 - image, "mirrored": image[:, ::-1]}
    for name, pixels in (expected | {"clean": image, "90": np.rot90(image), "0": image}).items():
        transform = data.turn if name.isdigit() else data.transform
        np.testing.assert_allclose(transform(x, None, name)[0, 0], pixels, atol=1e-5, err_msg=name)


def write_mnist(folder, n=300, packed=False):
    """Each image carries its own number in its middle, where no rotation moves it."""
    folder.mkdir(parents=True)
    for prefix, count in ("train", n), ("t10k", 50):
        images = np.broadcast_to((np.arange(count) % 256).astype(np.uint8)[:, None, None], (count, 28, 28))
        for kind, array in ("images-idx3", images), ("labels-idx1", (np.arange(count) % 10).astype(np.uint8)):
            content = bytes([0, 0, 8, array.ndim]) + b"".join(k.to_bytes(4) for k in array.shape) + array.tobytes()
            (folder / f"{prefix}-{kind}-ubyte{'.gz' * packed}").write_bytes(
                gzip.compress(content) if packed else content
            )


@pytest.mark.parametrize("place, packed", [("MNIST/raw", True), ("MNIST/MNIST/raw", False)])
def test_mnist_in_either_form(tmp_path, place, packed):
    write_mnist(tmp_path / "root" / place, packed=packed)
    splits = load("mnist", "clean")
    assert [len(part) for part in (splits.train, splits.validation, splits.test, splits.target)] == [285, 15, 50, 50]
    assert splits.domains == ["rotated", "blurred", "inverted", "mirrored"]
    damaged = next((tmp_path / "root" / place).glob("t10k-images*"))
    damaged.write_bytes(damaged.read_bytes()[:-20])
    with pytest.raises(Error, match="t10k-images.* is damaged"):
        mnist.read(settings.request(resolve()))


def test_rotated_mnist_draw(monkeypatch):
    n = 16_000
    numbered = torch.arange(n + 100.0).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
    monkeypatch.setattr(data, "load_digits", lambda s: data.Digits(numbered, np.arange(n + 100) % 10, n, ""))
    monkeypatch.setitem(data.DIGIT_SETS, "rotated-mnist", data.LI._replace(transform=lambda x, y, name: x))

    def numbers(split):
        return split.read(np.arange(len(split)))[:, 0, 0, 0].long().tolist()

    a, b, other = (
        loading.load(resolve(m, dataset="rotated-mnist", target="90", seed=k))
        for m, k in [("ciddg", 0), ("irm", 0), ("ciddg", 1)]
    )
    assert a.counts.min() >= 80 and a.counts.max() <= 160 and a.counts.float().std() > 15
    assert numbers(a.train) == numbers(b.train) != numbers(other.train)
    used = numbers(a.train) + numbers(a.validation)
    assert len(set(used)) == len(used) and max(used) < n and sorted(numbers(a.target)) == list(range(n, n + 100))
    assert sorted(numbers(a.test)) == sorted(numbers(a.target))


@pytest.mark.parametrize("seed", range(5))
def test_order(seed):
    rng = np.random.default_rng(seed)
    size, splits = int(rng.integers(6, 50)), load("rotated-digits", "90")
    s, n = resolve(batch_size=size, seed=seed), len(splits.train)
    stream = np.concatenate([sampling.order(splits.train, s)(step) for step in range(2 * n // size + 1)])
    assert sorted(stream[:n]) == sorted(stream[n : 2 * n]) == list(range(n)) != list(stream[:n])
    assert list(stream[:n]) != list(stream[n : 2 * n])
    balanced = [sampling.order(splits.train, s, balanced=True)(step) for step in range(20)]
    assert all(np.ptp(np.bincount(splits.train.d[batch])) <= 1 for batch in balanced)
    assert len(set(np.concatenate(balanced))) == 20 * size
    fixed, count = sampling.order(splits.train, resolve(batch_size=size, fixed_batches=True)), -(-n // size)
    first, second = ([tuple(fixed(step)) for step in range(k * count, (k + 1) * count)] for k in (0, 1))
    assert set(first) == set(second) and first != second


def test_streaming_gives_the_resident_batches(tmp_path, monkeypatch):
    root, s = tree(tmp_path / "set"), resolve(batch_size=5, augment=["none"])
    resident, streamed = load(root, "c").train, load(root, "c").train
    expected = list(sampling.for_training(resident, s, range(9), CPU, False))
    monkeypatch.setattr(batches, "RESIDENT_BYTES", 0)
    torch.testing.assert_close(list(sampling.for_training(streamed, s, range(9), CPU, False)), expected, rtol=0, atol=0)
    assert resident.resident is not None and streamed.resident is None


def augmented(names, x, **draws):
    u = torch.full((len(x), augment.DRAWS), 0.5)
    for column, value in draws.items():
        u[:, int(column[1:])] = value
    return augment.apply(x, names, u)


def test_each_augmentation_is_torchvisions():
    torch.manual_seed(0)
    x, close = 0.3 + 0.3 * torch.rand(2, 3, 28, 28), dict(atol=1e-3, rtol=0)
    torch.testing.assert_close(augmented(["colour", "grey", "flip", "shift"], x), x, **close)
    torch.testing.assert_close(augmented(["flip"], x, u6=0.1), x.flip(3), **close)
    torch.testing.assert_close(augmented(["shift"], x, u4=0.0, u5=0.99), TF.affine(x, 0, [2, -2], 1, [0, 0]), **close)
    torch.testing.assert_close(augmented(["colour"], x, u7=1), TF.adjust_brightness(x, 1.3), **close)
    torch.testing.assert_close(augmented(["colour"], x, u8=0), TF.adjust_contrast(x, 0.7), **close)
    torch.testing.assert_close(augmented(["colour"], x, u9=1), TF.adjust_saturation(x, 1.3), **close)
    torch.testing.assert_close(augmented(["grey"], x, u11=0.05), TF.rgb_to_grayscale(x, 3), **close)
    cropped = augmented(["crop"], x, u0=((24 / 28) ** 2 - 0.7) / 0.3, u2=0, u3=1)
    inner = (..., slice(1, -1), slice(1, -1))  # at the edges, ours reads on into the image
    torch.testing.assert_close(cropped[inner], TF.resized_crop(x, 4, 0, 24, 24, [28, 28])[inner], **close)
    hued = augmented(["colour"], x, u10=1)  # a turn about the grey axis, which is close to HSV's hue
    torch.testing.assert_close(TF.rgb_to_grayscale(hued), TF.rgb_to_grayscale(x), **close)
    ours, theirs = (v - v.mean(1, keepdim=True) for v in (hued, TF.adjust_hue(x, 0.3)))
    assert torch.cosine_similarity(ours, theirs).min() > 0.99


def test_jitter_is_its_formula():
    torch.manual_seed(0)
    x = torch.rand(2, 1, 28, 28)
    sharp = x + 3 * (x - TF.gaussian_blur(x, [7, 7], [1.0, 1.0]))
    mean = sharp.mean((1, 2, 3), keepdim=True)
    torch.testing.assert_close(augmented(["jitter"], x, u12=1, u13=0), (mean + 0.8 * (sharp - mean)).clamp(0, 1))


@pytest.mark.parametrize("channels", [1, 3])
def test_texture_is_a_literal_loop(channels):
    torch.manual_seed(0)
    x, u = torch.rand(5, channels, 9, 9), torch.rand(5, augment.TEXTURE_DRAWS)
    u[:, :2] = torch.tensor([[0.9, 0.5], [0.0, 0.4], [0.3, 0.4], [0.6, 0.0], [0.99, 0.4]])  # 0 to 4 passes
    batch = augment.apply(x, ["texture"], torch.cat([torch.rand(5, augment.DRAWS), u], 1))
    for passes, image in enumerate(x.expand(-1, 3, -1, -1).numpy()):
        kernel = 2 * u[passes, 2:].view(3, 3, 3, 3).numpy() - 1
        for _ in range(passes):
            y = [sum(ndimage.correlate(image[c], row[c], mode="nearest") for c in range(3)) for row in kernel]
            image = np.array([1 / (1 + np.exp(-1.5 * (c - c.mean()) / (c.var() + 1e-5) ** 0.5)) for c in y])
        np.testing.assert_allclose(batch[passes], image, atol=1e-4)


def test_each_image_has_its_own_draw():
    torch.manual_seed(0)
    x, u = torch.rand(1, 3, 16, 16).expand(20, -1, -1, -1), torch.rand(20, augment.DRAWS + augment.TEXTURE_DRAWS)
    names = ["crop", "flip", "colour", "grey", "jitter", "texture"]
    batch = augment.apply(x, names, u)
    torch.testing.assert_close(batch, torch.cat([augment.apply(x[:1], names, row[None]) for row in u]))
    assert len(batch.flatten(1).unique(dim=0)) == 20 and batch.min() >= 0 and batch.max() <= 1


def test_circle_and_painted_digits():
    circle, painted = load("circle-digits", None), load("painted-digits", None)
    assert (circle.held_out, circle.domains) == ("200", [str(45 * m) for m in range(8)])
    assert painted.held_out == "palette-4" and "palette-4" not in load("painted-digits", "none").domains
    palettes = []
    for split, m in (painted.train, 0), (painted.train, 1), (painted.train, 2), (painted.target, -1):
        rows = np.flatnonzero(split.d == m)
        colours = split.read(rows).float().sum((1, 2))
        colours = (2 * colours / colours.amax(1, keepdim=True)).round() / 2
        pairs = {(j, tuple(colour.tolist())) for j, colour in zip(split.y[rows], colours, strict=True)}
        assert len(pairs) == 10 and {colour for _, colour in pairs} == set(data.COLOURS)  # one colour for each class
        palettes.append(pairs)
    assert all(len(palettes[3] & source) <= 3 for source in palettes[:3])
