import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import KINDS_OF_LOOP, ROOT, SHALLOW, decode, own, picture, python, result, run_the_docs_snippet, tree
from PIL import Image

from nanodg import Error, evaluate, predict
from nanodg.runs import opening
from nanodg.training import loading

FIXTURE = ROOT / "tests" / "released" / "0.1.0-conditional"


@pytest.mark.parametrize("method", KINDS_OF_LOOP)
def test_predictions_give_the_reported_accuracy(train, method, tmp_path):
    root = tree(tmp_path / "set", classes=("cat", "dog", "eel"), n=7)
    flags = dict(anchors=20, autoencoder_epochs=1) if method in SHALLOW else {}
    folder = train(method, **own(root, precision="bfloat16", image_size=8, lr=1e-3, **flags))
    shutil.move(root / "c", "new")
    for gone in root, tmp_path / "user-cache":
        shutil.rmtree(gone)
    labelled = predict.Predictor(folder, "cpu")("new")
    assert 100 * sum(p.label == Path(p.path).parent.name for p in labelled) / 21 == result(folder)["target_accuracy"]
    assert all((p.domain in ("a", "b")) == (result(folder)["domain_accuracy"] is not None) for p in labelled)


def test_saved_weights_give_the_reported_accuracies(train):
    folder = train("conditional", steps=30, average=0.5, backbone="digits-pooled", image_size=12, precision="bfloat16")
    _, _, s, model = opening.load(folder)
    splits, figures = loading.load(s), result(folder)
    test, target = (
        evaluate.score(model, part, torch.device("cpu"), torch.float32) for part in (splits.test, splits.target)
    )
    assert (test.accuracy, test.domain_accuracy) == (figures["in_domain_accuracy"], figures["domain_accuracy"])
    assert target.accuracy == figures["target_accuracy"]


def test_the_script_writes_csv_and_no_formula(train, tmp_path):
    folder = train("conditional", **own(tree(tmp_path / "set", ("@a", "+b", "c"), ("=cat", "-dog"))))
    names = ["=1+1.png", "猫, 'x'.png"]
    for name in names:
        picture(0).save(name)
    Path("broken.png").write_text("no image")
    done = python(ROOT / "predict.py", folder, *names, "broken.png", check=False)
    header, *rows = csv.reader(io.StringIO(done.stdout))
    assert header == ["path", "class", "confidence", "domain"] and 0.5 <= float(rows[0][2]) <= 1
    assert [row[0] for row in rows] == ["./" + names[0], names[1]]
    assert rows[0][1] in ("'=cat", "'-dog") and rows[0][3] in ("'@a", "'+b")
    assert done.returncode == 1 and "cannot read broken.png" in done.stderr and "Traceback" not in done.stderr


def test_an_embedding_model_is_told_the_domain(train):
    model = predict.Predictor(train("embedding"))
    picture(0).save("x.png")
    assert model("x.png", domain="0")[0].confidence != model("x.png", domain="60")[0].confidence
    with pytest.raises(Error, match="give --domain"):
        model("x.png")
    with pytest.raises(Error, match="no file or folder absent.png"):
        model("absent.png")


@pytest.mark.parametrize("module", ["planted", "os", "../planted", "runner", ["x"]])
def test_loading_a_run_executes_nothing(module, monkeypatch):
    run = Path(shutil.copytree(FIXTURE, "run"))
    (run / "planted.py").write_text("METHODS = ('x',)\nopen('executed', 'w')")
    monkeypatch.syspath_prepend(run)
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | {"module": module}))
    with pytest.raises(Error, match="no method file"):
        predict.Predictor(run)
    assert not os.path.exists("executed")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_damaged_run_is_named(name):
    path = Path(shutil.copytree(FIXTURE, "run"), name)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(Error, match=f"{name} is damaged"):
        predict.Predictor("run")


def test_format_1_always_opens(tmp_path, capsys):
    """Never write this fixture again: it stands for the run folders that users have."""
    shutil.copytree(FIXTURE, "run")
    labelled = predict.Predictor("run")(tree(tmp_path / "set") / "c")
    accuracy = 100 * sum(p.label == Path(p.path).parent.name for p in labelled) / len(labelled)
    assert accuracy == result(FIXTURE)["target_accuracy"] == 100
    assert labelled[0].confidence == pytest.approx(0.9999, abs=1e-3)
    model = opening.load("run").model
    size = json.loads((FIXTURE / "config.json").read_text())["settings"]["image_size"]
    out = model(torch.arange(2 * 3 * size**2).view(2, 3, size, size) * 5 % 31 / 30)
    # As the last release computes them. Without FiLM, they would be -0.148, 0.850, -0.450 and 1.290.
    assert out.logits.flatten().tolist() == pytest.approx([0.3086, 0.4952, -0.0974, 1.0537], abs=1e-3)
    assert out.domain_logits.flatten().tolist() == pytest.approx([-0.3594, -0.2955, -0.2927, -0.3174], abs=1e-3)
    for rule in "validation-accuracy", "validation-loss", "oracle":
        evaluate.main(["run", "--selection", rule])
        assert "| conditional | 100.00 (1)" in capsys.readouterr().out


@pytest.mark.parametrize("filling, old", [(b"\0", False), (b"\xff", False), (b"\xff", True)])
def test_an_overwritten_model_is_refused(train, filling, old):
    path = Path(shutil.copytree(FIXTURE, "run") if old else train("conditional"), "model.safetensors")
    content = bytearray(path.read_bytes())
    content[20_000:20_100] = filling * 100
    path.write_bytes(content)
    with pytest.raises(Error, match="model.safetensors is damaged"):
        predict.Predictor(path.parent)


def test_images_arrays_and_lists_give_what_files_do(train):
    model = predict.Predictor(train("conditional"))
    image = picture(0, size=20)
    image.save("x.png")
    (expected,) = model("x.png")
    assert list(expected.probabilities) == model.classes and sum(expected.probabilities.values()) == pytest.approx(1)
    assert expected.probabilities[expected.label] == expected.confidence == max(expected.probabilities.values())
    array = np.array(image)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    forms = [image, array, array / 255, tensor, tensor / 255, array[None], [Path("x.png")], (image,), tensor[None]]
    predictions = model(*forms)
    assert [p.probabilities for p in predictions] == [pytest.approx(expected.probabilities, abs=1e-6)] * len(forms)
    assert model([]) == [] and len(model(np.stack([array] * 3), array[:, :, 0])) == 4
    for bad, message in (np.zeros((5, 5, 7)), "shape"), (array / 64 - 2, "normalisation"), (3, "from a int"):
        with pytest.raises(Error, match=message):
            model(bad)


def test_exported_models_load_without_nanodg(train, tmp_path):
    x, expected = torch.rand(5, 3, 16, 16), {}
    flags = own(tree(tmp_path / "set", n=5), steps=2)
    for method, more in [
        ("conditional", dict(backbone="resnet18", weights="none", domain_net="shared")),
        ("embedding", {}),
        ("ciddg", dict(backbone="digits-pooled")),
        ("mcd", {}),
        ("kda", dict(anchors=10)),
    ]:
        folder = train(method, **flags | more)
        predict.main([str(folder), "--export", f"{method}.pt2", "--domain", "b"])
        expected[method] = opening.load(folder).model(x, torch.ones(5, dtype=torch.int64)).logits.detach()
    torch.save((x, expected), "expected.pt")
    check = """
import sys, torch
x, expected = torch.load("expected.pt")
for method, logits in expected.items():
    extra = {"classes.json": ""}
    model = torch.export.load(f"{method}.pt2", extra_files=extra).module()
    for n in 1, 5:
        torch.testing.assert_close(model(x[:n]), logits[:n], atol=1e-3, rtol=1e-3)
print(extra["classes.json"], "nanodg" in sys.modules)
"""
    assert python("-c", check).stdout.strip() == '["cat", "dog"] False'


def test_the_docs_snippet_reads_photos_as_predict_does(train):
    predictor = predict.Predictor(train("unconditional", **own(tree(Path("set")), steps=20)))
    predictor.export("model.pt2")
    tag = Image.Exif()
    tag[274] = 6
    picture(1, 1).transpose(Image.Transpose.ROTATE_90).save("sideways.jpg", exif=tag)
    see_through = picture(2).convert("RGBA")
    see_through.putalpha(Image.linear_gradient("L").resize((16, 16)))
    see_through.save("clear.png")
    picture(3, size=400).save("large.jpg")
    for path in "sideways.jpg", "clear.png", "large.jpg":
        names = run_the_docs_snippet(path)
        assert np.array_equal(np.asarray(names["image"]), next(decode([path], 16)).pixels)
        assert names["label"] == predictor(path)[0].label


def test_a_context_model_takes_each_site_by_itself(train):
    root = tree(Path("set"))
    predictor = predict.Predictor(train("context", **own(root, steps=20, film_lr=10)))

    def confidences(*inputs, **flags):
        return [p.confidence for p in predictor(*inputs, **flags)]

    apart = confidences("set/a") + confidences("set/b") + confidences("set/c")
    assert confidences("set") == pytest.approx(apart, abs=1e-5)
    assert confidences("set", domain="one") != pytest.approx(apart, abs=1e-5)
    rows = [f"{path},{path.parts[1]}" for path in sorted(root.rglob("*.png"))]
    Path("list.csv").write_text("\n".join(["path,site", *rows]))
    assert confidences("list.csv") == pytest.approx(apart, abs=1e-5)
    for name in "north", "south":
        shutil.copytree("set/a/cat", f"loose/{name}")
    with pytest.raises(Error, match="north.*south may be several.*--domain"):
        predictor("loose")


def test_a_context_needs_a_set_and_doubts_a_set_of_one_class(train, capsys):
    folder = train("context", **own(tree(Path("set")), steps=30))
    predictor = predict.Predictor(folder)
    for few in "set/c/cat/0-0.png", "set/c/cat", [picture(0)] * 3:
        with pytest.raises(Error, match="needs 16 images of a site"):
            predictor(few)
    shutil.copytree("set/c/cat", "few/cat")
    with pytest.raises(Error, match="needs 16 images of a site"):
        evaluate.main([str(folder), "--on", "few"])
    capsys.readouterr()
    predictor("set/c")
    assert "assumes" not in capsys.readouterr().err
    predictor([picture(k) for k in range(20)])
    assert "assumes that a set is a fair sample" in capsys.readouterr().err


def test_the_docs_lines_for_onnx_and_for_another_device(train):
    import onnxruntime

    predictor = predict.Predictor(train("conditional", **own(tree(Path("set")))))
    predictor.export("model.pt2")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "running.md").read_text("utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "onnx" in block]
    names = {}
    exec(code.replace('"cuda"', '"meta"'), names)  # every tensor must move there too, and no GPU is needed
    assert names["model"](torch.rand(3, 3, 16, 16, device="meta")).shape == (3, 2)
    session = onnxruntime.InferenceSession("model.onnx")
    for n in 1, 5:
        x = torch.rand(n, 3, 16, 16)
        (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), predictor.model(x).logits, atol=1e-4, rtol=1e-4)
