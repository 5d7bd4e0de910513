"""Writing, renewing and finding run folders."""

import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
from helpers import (
    edit,
    interrupt,
    own,
    picture,
    resolve,
    result,
    same_weights,
    tree,
)

from nanodg import (
    Error,
    conditional,
    console,
    files,
    predict,
    runner,
    settings,
    supervisor,
)
from nanodg.datasets import decoding
from nanodg.runs import opening, reading, writing
from nanodg.training import batches


def test_a_stopped_fresh_command_renews_every_target(train, monkeypatch):
    flags = own(tree(Path("set")), None, backbone="digits-small", steps=2, evaluations=1)
    folders = runner.train("unconditional", **flags)
    for folder in folders:
        edit(folder / "result.json", '"resumed_from_step"', '"old": true, "resumed_from_step"')
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(supervisor.Supervisor, "before_batch", lambda run, step: signal.raise_signal(signal.SIGTERM))
        runner.train("unconditional", **flags, fresh=True)
    assert runner.train("unconditional", **flags) == folders and not any("old" in result(f) for f in folders)


def test_a_run_without_its_model_is_trained_again(train, finished):
    folder = finished("unconditional")
    (folder / "model.safetensors").unlink()
    assert predict.Predictor(train("unconditional")).folder == folder


@pytest.mark.parametrize("error", [MemoryError(), OSError(12, "Cannot allocate memory"), RuntimeError("out of memory")])
def test_too_little_memory_is_not_called_damage(finished, monkeypatch, error):
    folder = finished("unconditional")
    picture(0).save("x.png")

    def fail(*_):
        raise error

    for module, name in (safetensors.torch, "load_file"), (decoding, "upright_on_white"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="out of memory"), console.command():
            patch.setattr(module, name, fail)
            predict.main([str(folder), "x.png"])


def test_another_tools_result_is_passed_over(finished):
    folder = finished("unconditional")
    Path("runs/tune").mkdir()
    Path("runs/tune/result.json").write_text('{"loss": 1}\n{"loss": 2}')
    assert reading.finished("runs") == [folder]


@pytest.mark.parametrize("flag", ["out", "cache_dir"])
def test_a_file_where_a_folder_belongs(train, flag):
    Path("taken").touch()
    with pytest.raises(Error, match=f"{settings.flag(flag)} needs a folder, and taken is a file"):
        train("unconditional", **{flag: "taken/below"})


def test_what_makes_a_run(train, capsys, monkeypatch):
    first = train("conditional")
    stamp = (first / "result.json").stat().st_mtime_ns
    assert train("conditional", cache_dir="elsewhere", compile="off", lr=resolve(dataset="rotated-digits").lr) == first
    assert (first / "result.json").stat().st_mtime_ns == stamp and "code has changed" not in capsys.readouterr().err
    with pytest.raises(Error):
        train("conditional", fresh=True, weights="absent.pth")
    before = shutil.copytree(first, first.parents[3] / "copy")
    assert train("conditional", fresh=True) == first and (first / "result.json").stat().st_mtime_ns != stamp
    assert same_weights(first, before)  # one seed gives the same weights twice
    others = [train("conditional", **flags) for flags in (dict(seed=1), dict(lam=0.2), dict(target="0"))]
    assert len({first, *others}) == 4 and not any(same_weights(first, other) for other in others)


def test_a_run_keeps_its_name_in_every_release(train):
    """That is how an earlier version's run of the same experiment is found."""
    s = conditional.Settings(method="conditional", dataset="digits", steps=5, lam=0.5)
    assert (
        writing.name_for(s, SimpleNamespace(fingerprint="0123", extras=batches.Extras()), "clean")
        == "clean-seed0-a5f224c657"
    )


def test_a_second_process_is_refused(train, finished):
    folder = finished("conditional")
    with files.lock(folder / "run"), pytest.raises(Error, match="another process is running"):
        train("conditional", fresh=True)
    assert (folder / "result.json").exists()


@pytest.mark.parametrize("failing", ["checkpoint.bin", "model.safetensors", "result.json"])
def test_fresh_keeps_the_old_result_until_the_new_one_is_whole(train, finished, monkeypatch, failing):
    folder = finished("conditional")
    for name in "probes.json", "swap.png", "my notes.txt":
        (folder / name).write_text("old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    write = files.write

    def full_disk(path, *chunks, **options):
        if path.name == failing:
            raise Error("the disk is full")
        write(path, *chunks, **options)

    with monkeypatch.context() as patch, pytest.raises(Error, match="disk is full"):
        patch.setattr(files, "write", full_disk)
        train("conditional", fresh=True)
    assert {path: path.read_bytes() for path in before} == before and opening.load("runs").folder == folder
    train("conditional", fresh=True)
    assert not (folder / "probes.json").exists() and not (folder / "swap.png").exists()
    assert (folder / "my notes.txt").exists() and not (folder / ".fresh").exists() and opening.load(folder)


def test_a_stopped_fresh_run_goes_on_without_the_flag(train, finished, monkeypatch):
    folder = finished("conditional")
    interrupt(monkeypatch, train, "conditional", 3, fresh=True)
    assert result(folder)["resumed_from_step"] == 0
    assert result(train("conditional"))["resumed_from_step"] == 4 and len(list(folder.iterdir())) == 6
