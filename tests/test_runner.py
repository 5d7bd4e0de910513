import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ADAPTING,
    DEEP,
    ROOT,
    SHALLOW,
    build,
    closing_table,
    interrupt,
    own,
    python,
    resolve,
    result,
    same_weights,
    tree,
    weights,
)

from nanodg import Error, conditional, console, evaluate, runner, settings, supervisor
from nanodg.runs import opening, reading, registry
from nanodg.training import checkpoint, dataset_base, devices, loading, sampling

KEYS = "format dataset method preset target seed selected_step resumed_from_step in_domain_accuracy target_accuracy"
KEYS += " oracle_target_accuracy n_target seconds train_images_per_second domain_accuracy"


def test_the_main_command(tmp_path):
    done = python(
        ROOT / "conditional.py",
        "--dataset",
        "rotated-digits",
        "--steps",
        10,
        "--backbone",
        "digits-small",
        "--image-size",
        12,
        cold=True,
    )
    folders = reading.finished("runs")
    assert [result(folder)["target"] for folder in folders] == ["0", "30", "60", "90"]
    for folder in folders:
        names = {"config.json", "log.jsonl", "model.safetensors", "curves.png", "result.json", "summary.txt"}
        assert {path.name for path in folder.iterdir()} == names and set(KEYS.split()) <= set(result(folder))
        assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG") and len(reading.read_log(folder)) == 10
        assert f"{result(folder)['target_accuracy']:.2f}" in done.stdout and f"run: {folder}" in done.stdout
    assert "| mean" in done.stdout and "selected on the target" in done.stdout and "\r" not in done.stderr


@pytest.mark.parametrize("file", sorted(set(registry.methods().values())))
def test_each_script(file, capsys):
    small = ["--samples", "50", "--anchors", "30"] * (file == "shallow")
    flags = ["--dataset", "rotated-digits", "--target", "0", "--steps", "4", "--batch-size", "12", "--image-size", "12"]
    runner.main(registry.module(file).__name__, flags + small)
    (folder,) = reading.finished("runs")
    assert result(folder)["method"] == registry.module(file).METHODS[0] and f"run: {folder}" in capsys.readouterr().out


def test_a_published_figure_stands_only_beside_its_like(finished):
    folder = finished("conditional")

    def columns(**changes):
        figures = result(folder) | dict(dataset="pacs", target="sketch", n_target=3929) | changes
        copy = shutil.copytree(folder, folder.parent / "copy", dirs_exist_ok=True)
        (copy / "result.json").write_text(json.dumps(figures))
        header, _, row = (line.split("|")[1:-1] for line in closing_table(copy).splitlines() if line[:1] == "|")
        return {name.strip(): cell.strip() for name, cell in zip(header, row, strict=True) if "published" in name}

    assert columns() == {"published": "71.76", "published oracle": "77.34"}  # Monteiro et al.'s Tables 5 and 3
    assert columns(method="unconditional") == {"published oracle": "74.58"}
    assert columns(method="ciddg") == {} and columns(method="ciddg", validation_accuracy=None) == {"published": "64.45"}
    assert columns(settings={"exclude": ["photo"]}) == columns(n_target=3000) == {}
    mnist = dict(dataset="mnist", target="clean", n_target=10_000)
    assert columns(**mnist) == {} and columns(**mnist, validation_accuracy=None) == {"published": "93.66"}
    assert columns(dataset="domainnet", n_target=69_128) == {}  # the whole domain, and not its test list
    assert columns(dataset="domainnet", n_target=20_916) == {"published": "49.89", "published oracle": "50.52"}


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dataset nope", "choose from mnist, digits, .*domainnet"),
        ("--dataset pacs --target nope", "choose from art_painting, cartoon, photo, sketch"),
        ("--dataset digits --exclude nope", "choose from rotated"),
        ("--dataset rotated-digits --target 0 --exclude 0", "both --target and --exclude"),
        ("--method nope", "choose from .*self-modulated"),
        ("--data digits", "unrecognized"),
        ("--steps 0", "--steps is 0"),
        ("--lr nan", "--lr is nan"),
        ("--image-size 100000", "--image-size is 100000; give a number from 8 to 2048"),
        ("--steps 1 --epochs 1", "not both"),
        ("--device tpu", "choose from auto, cuda"),
        ("--device cuda:99", "CUDA"),
        ("--dataset digits --steps 20 --optimiser sgd --lr 1e25", r"diverged.* at step \d"),
        ("--dataset digits --steps 1 --optimiser sgd --lr 1e30", "diverged.* at step 1"),
        ("--dataset digits --batch-size 1000000", "give 65,536 at most"),
        ("--dataset pacs --batch-size 60000 --image-size 224", "give 21,399 at most"),
    ],
)
def test_bad_input(flags, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        runner.main(conditional.__name__, flags.split())
    assert stop.value.code and re.search(message, f"{stop.value.code} {capsys.readouterr().err}")
    assert not list(tmp_path.rglob("result.json"))


def test_out_of_memory_names_the_flags(train, monkeypatch):
    monkeypatch.setattr(conditional, "objective", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="out of memory; .*lower --batch-size or --image-size"), console.command():
        train("conditional")


def test_flags_beat_the_preset():
    assert (resolve(preset="paper").epochs, resolve(preset="paper", steps=3).epochs) == (10, None)
    assert resolve(epochs=2).steps is None and resolve(lr=1).lr == 1 != resolve().lr


@pytest.mark.parametrize("preset", ["quick", "best"])
@pytest.mark.parametrize("dataset", ["mnist", "rotated-mnist", "pacs"])
def test_a_preset_is_the_same_for_every_method(dataset, preset):
    shared = [name for name in vars(runner.settings.Shared()) if name not in ("method", "weights")]
    each = [resolve(method, dataset=dataset, preset=preset) for method in registry.methods()]
    assert len({tuple(getattr(s, name) for name in shared) for s in each}) == 1


def test_the_average_is_the_mean_of_the_last_iterates(train):
    flags = dict(validation=0, warmup=0, schedule="constant", backbone="digits-pooled")
    iterates = [weights(train("unconditional", steps=steps, **flags)) for steps in (4, 5, 6)]
    for name, mean in weights(train("unconditional", steps=6, average=0.5, **flags)).items():
        if mean.is_floating_point():
            torch.testing.assert_close(mean, sum(iterate[name] for iterate in iterates) / 3)


def test_the_selected_step_is_what_is_saved(train):
    flags = dict(warmup=0, schedule="constant", lr=0.1)
    folder = train("unconditional", steps=12, evaluations=12, **flags)
    rows, figures = reading.read_log(folder), result(folder)
    assert figures["validation_accuracy"] == max(row["validation_accuracy"] for row in rows)
    assert figures["oracle_target_accuracy"] == max(row["target_accuracy"] for row in rows)
    assert figures["selected_step"] < 12
    assert same_weights(folder, train("unconditional", steps=figures["selected_step"], evaluations=1, **flags))


def test_adam_clipping_and_the_schedule_are_pytorchs(train, monkeypatch):
    seen, training = [], sampling.for_training
    monkeypatch.setattr(sampling, "for_training", lambda *a: (seen.append(b) or b for b in training(*a)))
    flags = dict(steps=4, warmup=0.5, lr=1e-3, beta1=0.6, beta2=0.9, l2=0.1, clip=0.05, validation=0)
    saved = weights(train("unconditional", **flags))
    model = build("unconditional", dataset="rotated-digits", backbone="digits-small", image_size=12)
    optimiser = torch.optim.Adam(model.parameters(), betas=(0.6, 0.9), weight_decay=0.1)
    for (x, y, _), factor in zip(seen, [0.5, 1, 1, 0.5], strict=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x.contiguous()).logits, y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimiser.param_groups[0]["lr"] = 1e-3 * factor
        optimiser.step()
    torch.testing.assert_close(saved, model.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("method", DEEP + SHALLOW)
def test_the_target_does_not_leak(train, method, tmp_path):
    """Adaptation may see the target's images, but not its labels. No other method may see either."""
    same, relabelled, replaced = (tree(tmp_path / name, n=8) for name in ("same", "relabelled", "replaced"))
    for k in range(5):
        os.rename(relabelled / "c" / "cat" / f"0-{k}.png", relabelled / "c" / "dog" / f"0-{k}.png")
        os.rename(relabelled / "c" / "dog" / f"1-{k}.png", relabelled / "c" / "cat" / f"1-{k}.png")
    tree(replaced, "c", seed=7, n=8)
    flags = dict(anchors=20, autoencoder_epochs=1, image_size=8) if method in SHALLOW else dict(evaluations=3)
    first, second = (train(method, **own(root, **flags)) for root in (same, relabelled))
    third = train(method, **own(replaced, **flags))
    assert len({first, second, third}) == 3 and result(first)["selected_step"] == result(second)["selected_step"]
    assert result(first)["sees_target"] == (method in [*ADAPTING, "context"])
    assert same_weights(first, second) and same_weights(first, third) == (method not in ADAPTING)


def assert_identical(a, b):
    assert same_weights(a, b) and (a / "log.jsonl").read_text() == (b / "log.jsonl").read_text()


@pytest.mark.parametrize("method", DEEP)
def test_every_method_resumes_exactly(train, method, monkeypatch, capsys):
    flags = dict(steps=8, average=0.7, backbone="digits-pooled", image_size=8)
    flags |= dict(rounds=1) if method == "dctn" else {}
    interrupt(monkeypatch, train, method, 4, signal.SIGINT, "_evaluate", **flags)
    interrupt(monkeypatch, train, method, 6, **flags)
    assert "stopped and saved at step 7; the same command goes on" in capsys.readouterr().err
    resumed = train(method, **flags)
    assert result(resumed)["resumed_from_step"] == 7
    assert_identical(resumed, train(method, out="straight", **flags))


@pytest.mark.parametrize("flags", [dict(precision="float16"), dict(precision="bfloat16"), dict(optimiser="sgd")])
def test_other_precisions_and_sgd_resume_too(train, monkeypatch, flags):
    flags = dict(flags, image_size=8)
    interrupt(monkeypatch, train, "adversarial", 3, **flags)
    assert_identical(train("adversarial", **flags), train("adversarial", out="straight", **flags))


def test_float16_scales_its_loss_and_undoes_that(train):
    flags = dict(optimiser="sgd", lr=0.05, clip=1, validation=0, image_size=8)
    half, full = (weights(train("conditional", precision=precision, **flags)) for precision in ("float16", "float32"))
    start = build("conditional", dataset="rotated-digits", backbone="digits-small", image_size=8).state_dict()
    a, b = (torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in (half, full))
    assert 0 < (a - b).norm() < 0.05 * b.norm()


def test_a_damaged_checkpoint_costs_no_earlier_state(train, monkeypatch, capsys, tmp_path):
    interrupt(monkeypatch, train, "ciddg", 2)
    interrupt(monkeypatch, train, "ciddg", 4)
    (latest,) = tmp_path.rglob("checkpoint.bin")
    content = bytearray(latest.read_bytes())
    content[len(content) // 2] ^= 1
    latest.write_bytes(content)
    shutil.copytree("runs", "both")
    resumed = train("ciddg")
    assert "checkpoint.bin is damaged" in capsys.readouterr().err and result(resumed)["resumed_from_step"] == 3
    assert_identical(resumed, train("ciddg", out="straight"))
    next(tmp_path.rglob("checkpoint-previous.bin")).write_bytes(b"")
    with pytest.raises(Error, match="is damaged.*--fresh"):
        train("ciddg", out="both")
    assert result(train("ciddg", out="both", fresh=True))["resumed_from_step"] == 0


def test_a_full_disk_costs_no_earlier_state(train, monkeypatch, tmp_path):
    def fsync(_):
        if list(tmp_path.rglob("checkpoint.bin")) and list(tmp_path.rglob(".checkpoint.bin.part")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    interrupt(monkeypatch, train, "conditional", 2)
    with monkeypatch.context() as patch, pytest.raises(Error, match="No space left.*same command"):
        patch.setattr(os, "fsync", fsync)
        train("conditional")
    assert result(resumed := train("conditional"))["resumed_from_step"] == 3
    assert_identical(resumed, train("conditional", out="straight"))


def test_checkpoints_come_by_the_clock_and_at_the_end(train, monkeypatch):
    saved = []
    monkeypatch.setattr(checkpoint, "write", lambda folder, state: saved.append(state["record"]["done"]))
    train("conditional")
    monkeypatch.setattr(supervisor, "CHECKPOINT_SECONDS", -1)
    train("conditional", seed=1)
    assert saved == [6, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("method, flags", [("conditional", dict(domain_net="shared")), ("ciddg", {}), ("dann", {})])
def test_losses_compile_to_one_graph(train, monkeypatch, method, flags, tmp_path):
    """Traced with autograd but not turned into C++, which needs a compiler."""
    compile_, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, fullgraph=True, backend=backend, **options))
    flags = own(tree(tmp_path / "set", n=4), steps=3, batch_size=4, optimiser="sgd", validation=0, **flags)
    flags |= dict(backbone="resnet18", weights="none", image_size=32, gamma=0.1) if method == "conditional" else {}
    compiled, eager = (weights(train(method, compile=mode, out=mode, **flags)) for mode in ("on", "off"))
    assert len(graphs) == 1
    torch.testing.assert_close(compiled, eager)


def test_a_process_compiles_for_any_number_of_runs(train, monkeypatch):
    compile_, graphs = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, backend=lambda g, _: graphs.append(g) or g))
    with torch._dynamo.config.patch(recompile_limit=1):
        for batch_size in 4, 5, 6:
            train("unconditional", compile="on", batch_size=batch_size, steps=1)
    assert len(graphs) == 3


def test_devices(monkeypatch):
    for cards, mps, expected in (2, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu"):
        monkeypatch.setattr(devices, "gpus", lambda cards=cards: list(range(cards)))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda mps=mps: mps)
        assert str(devices.pick("auto")) == expected
    with pytest.raises(Error, match="CUDA is not available"):
        devices.pick("cuda")
    for capability, dtype in ((9, 0), torch.bfloat16), ((7, 5), torch.float16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
        assert devices.dtype("auto", torch.device("cuda")) == dtype


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_bf16": False}, torch.bfloat16),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": False, "amx_bf16": False}, torch.float32),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, torch.bfloat16),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, torch.float32),
        ({}, torch.float32),
    ],
)
def test_a_cpu_gets_bfloat16_only_where_it_is_faster(monkeypatch, cpu, expected):
    monkeypatch.setattr(devices, "_cpu", lambda: cpu)
    assert devices.dtype("auto", torch.device("cpu")) == expected
    assert devices.dtype("auto", torch.device("mps")) == torch.float32
    assert devices.dtype("bfloat16", torch.device("cpu")) == torch.bfloat16


def test_importing_changes_nothing():
    state = (
        "(torch.get_rng_state().tolist(), torch.get_num_threads(), torch.backends.cudnn.benchmark, dict(os.environ),"
    )
    state += " torch.backends.cuda.matmul.allow_tf32, signal.getsignal(2), PIL.Image.MAX_IMAGE_PIXELS)"
    paths = [path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("nanodg/**/[a-z]*.py")]
    names = [".".join(path.parts) for path in paths if path.stem != "timm_models"]  # only a run imports that
    names += [f"nanodg.{path.stem}" for path in ROOT.glob("*.py")]
    assert len(names) > 50
    code = f"import os, signal, sys, torch, PIL.Image; before = {state}; import {', '.join(names)}; "
    code += (
        f"print(before == {state}, [m for m in ('sklearn', 'matplotlib', 'torchvision', 'scipy') if m in sys.modules])"
    )
    assert python("-c", code, cwd=ROOT, cold=True).stdout.strip() == "True []"


@pytest.mark.parametrize("flags", [dict(lr=1000), dict(lr=1000, validation=0), dict(lr=1000, steps=1), dict(lr=10)])
@pytest.mark.parametrize("method", ["dann", "unconditional"])
def test_a_huge_but_finite_loss_stops_the_run(train, method, flags, tmp_path):
    with pytest.raises(Error, match=r"diverged: the loss reached .*e\+"):
        train(method, **dict(dataset="digits", target="clean", steps=20) | flags)
    assert not list(tmp_path.rglob("result.json"))


def test_a_huge_penalty_is_not_divergence(train):
    assert result(train("rex", strength=1e9, steps=20))["target_accuracy"] is not None


def test_python_arguments_mean_what_flags_do(train):
    loose = dict(target=90, seed=np.int64(1), steps=6.0, lr=np.float64(0.01), exclude="30", augment={"color", "gray"})
    typed = dict(target="90", seed=1, steps=6, lr=0.01, exclude=["30"], augment=["colour", "grey"])
    assert resolve(**loose, epochs=None) == resolve(**typed) and resolve(**loose).augment == ("colour", "grey")
    assert train("conditional", **loose) == train("conditional", **typed)
    assert resolve(exclude=30, augment="crop") == resolve(exclude=np.array([30]), augment=("crop",))
    assert settings.parser([settings.Shared], ["x"]).parse_args(["--augment", "color"]).augment == ["color"]
    assert resolve(augment=["color"]).augment == ("colour",)


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(lr=np.float64(-1)), "--lr is -1.0; give a number from 0"),
        (dict(lr=torch.tensor(float("nan"))), "--lr is nan"),
        (dict(lr="fast"), "--lr is 'fast'; give a number"),
        (dict(steps=1.5), "--steps is 1.5; give a whole number"),
        (dict(steps=True), "--steps is True"),
        (dict(fresh="no"), "give True or False"),
        (dict(target=["0", "30"]), "--target is .*give a string"),
        (dict(augment=["crop", "blur"]), "unknown --augment 'blur'"),
        (dict(backbone="vgg"), "unknown --backbone"),
        (dict(preset="fast"), "unknown --preset"),
        (dict(learning_rate=0.1), "no setting 'learning_rate'; did you mean lr"),
        (dict(batchsize=3), "did you mean batch_size"),
    ],
)
def test_python_arguments_pass_the_checks_of_flags(train, flags, message):
    with pytest.raises(Error, match=message):
        train("conditional", **flags)


def test_a_run_that_resumes_in_another_precision_records_both(train, monkeypatch):
    monkeypatch.setattr(devices, "dtype", lambda *_: torch.bfloat16)
    interrupt(monkeypatch, train, "unconditional", 3)
    monkeypatch.setattr(devices, "dtype", lambda *_: torch.float32)
    config = json.loads((train("unconditional") / "config.json").read_text())
    assert config["precisions"] == ["torch.bfloat16", "torch.float32"]


@pytest.mark.parametrize("seed, validation", [(0, 0.1), (1, 0.02), (2, 0.02), (3, 0)])
def test_training_keeps_the_row_that_the_rule_selects(train, seed, validation):
    folder = train("unconditional", seed=seed, validation=validation, steps=12, evaluations=12, lr=0.03)
    rows = reading.read_log(folder)
    best = max(rows, key=lambda row: (row["validation_accuracy"] or 0, row["step"]))
    _, _, s, model = opening.load(folder)
    saved = evaluate.score(model, loading.load(s).validation, torch.device("cpu"), torch.float32)
    assert (result(folder)["selected_step"], saved.loss) == (best["step"], pytest.approx(best["validation_loss"]))
    assert result(folder)["oracle_target_accuracy"] == max(row["target_accuracy"] for row in rows)


def test_the_last_weights_meet_the_target_once(train, monkeypatch):
    score, splits = evaluate.score, []
    monkeypatch.setattr(
        evaluate, "score", lambda model, split, *rest: splits.append(split) or score(model, split, *rest)
    )
    train("unconditional", evaluations=1)
    assert splits.count(splits[-1]) == 1 and splits[-1].d.max() == -1


def test_a_mistyped_flag_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        runner.main(conditional.__name__, ["--learning-rate", "0.1"])
    assert "did you mean --lr?" in capsys.readouterr().err


def test_every_method_takes_the_same_number_of_steps(train, tmp_path, monkeypatch):
    root = tree(tmp_path / "set", n=5)
    tree(root, "a", n=30)  # so that an equal share for each source would need a longer run
    taken = []
    before_batch = supervisor.Supervisor.before_batch
    monkeypatch.setattr(supervisor.Supervisor, "before_batch", lambda *a: taken.append(a[1]) or before_batch(*a))
    flags = own(root, steps=1, min_epochs=1, batch_size=16, image_size=8, validation=0, test=0)
    for method in [*DEEP, ROOT / "examples" / "groupdro.py"]:
        taken.clear()
        train(method, **flags | ({"target": "none"} if method == "context" else {"exclude": ()}))
        assert len(taken) == 5, method  # 70 images, or 80 with the target's


@pytest.mark.parametrize("method", ["rex", "irm"])
def test_sgd_has_its_momentum_at_every_step(train, method, monkeypatch):
    """If float16 skips a step, fused SGD leaves a momentum that it had to make uninitialised."""
    step, has_momentum = torch.optim.SGD.step, []

    def checked(optimiser):
        has_momentum.append(all("momentum_buffer" in optimiser.state[p] for p in checkpoint.parameters_of(optimiser)))
        return step(optimiser)

    monkeypatch.setattr(torch.optim.SGD, "step", checked)
    train(method, optimiser="sgd", strength=10, anneal=0.5, lr=1e-3)
    assert has_momentum == [True] * 6


@pytest.mark.parametrize("preset", ["quick", "best"])
def test_every_benchmark_gets_a_whole_pass_unless_a_length_is_given(preset):
    assert resolve(dataset="domainnet", preset=preset).min_epochs == 1
    assert resolve(dataset="domainnet", preset=preset, steps=5).min_epochs == 0


def test_evaluations_use_a_bounded_sample_with_every_class(monkeypatch):
    s = resolve(dataset=str(tree(Path("set"), n=40)), target="c", image_size=8, validation=0.5)
    whole = loading.load(s).validation
    monkeypatch.setattr(dataset_base, "MAX_VALIDATION", 20)
    sample = loading.load(s).validation
    assert len(whole) == 80 and 20 <= len(sample) <= 24 and set(sample.y) == set(sample.d) == {0, 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_a_notebook_has_turned_gradients_off(train, mode):
    with mode():
        assert result(train("unconditional"))["selected_step"] > 0 and not torch.is_grad_enabled()
