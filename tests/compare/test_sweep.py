import os
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import cases
import pytest
from helpers import ROOT, python, result, tree
from PIL import Image

from nanodg import Error, baselines, console, files, runner, sweep
from nanodg.compare import workers
from nanodg.runs import reading


def commands(capsys, *flags):
    sweep.main([*flags, "--print"])
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def test_a_sweep_goes_on_past_a_failure_and_skips_what_is_finished():
    flags = "--dataset digits --methods unconditional --steps 3 --optimiser sgd --grid lr=1e30,0.01"
    done = python(ROOT / "sweep.py", *flags.split(), check=False)
    (folder,) = reading.finished("runs")
    assert done.returncode == 1 and "1 of 2 jobs failed" in done.stderr and "--lr 1e+30" in done.stderr.splitlines()[-1]
    assert f"| ERM    | {result(folder)['target_accuracy']:.2f} (1)" in done.stdout
    stamp = (folder / "result.json").stat().st_mtime_ns
    sweep.main(flags.replace("1e30,", "").split())
    assert (folder / "result.json").stat().st_mtime_ns == stamp


def test_each_script_gets_the_flags_that_it_has(capsys):
    flags = "--dataset pacs --methods conditional unconditional --seeds 0 1 --exclude photo --domain-net shared --grid"
    jobs = commands(capsys, *flags.split(), "lam=0.1,0.2", "augment=none,crop+flip", "fixed-batches=true")
    assert len(jobs) == len({tuple(job) for job in jobs}) == (4 + 2) * 3 * 2
    for job in jobs:
        assert ("--lam" in job) == ("--domain-net" in job) == job[1].endswith("conditional.py")
        assert "--fixed-batches" in job and job[job.index("--target") + 1] != "photo"


@pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")
def test_printed_commands_are_quoted(tmp_path, capsys):
    target = "-it's $(touch executed); `touch executed`"
    root = tree(tmp_path / "my set", ("a", "b", target))
    flags = ["--dataset", str(root), f"--targets={target}", "--methods", "unconditional", "--backbone", "digits-small"]
    sweep.main([*flags, "--steps", "1", "--image-size", "8", "--print"])
    subprocess.run(["sh"], input=capsys.readouterr().out, text=True, check=True)
    assert result(reading.finished("runs")[0])["target"] == target and not os.path.exists("executed")


@pytest.mark.parametrize(
    "flags",
    [
        "--grid nope=1",
        "--grid lr",
        "--grid lr=-1",
        "--targets nope",
        "--seeds 0 -1",
        "--search 2 --preset paper",
        "--search 0",
        "--jobs 0",
    ],
)
def test_bad_flags_stop_it_before_any_job(flags):
    with pytest.raises(Error, match=f"{flags.split()[0][:6]}|--lr"):
        sweep.main(["--dataset", "digits", *flags.split()])
    assert not os.path.exists("runs")


def test_with_two_sites_it_says_once_what_needs_three_and_prints_a_line_for_each_job(tmp_path):
    flags = ["--dataset", str(tree(tmp_path / "set", "ab")), "--backbone", "digits-small", "--image-size", "8"]
    done = python(
        ROOT / "sweep.py",
        *flags,
        *["--steps", "1", "--seeds", "0", "1", "--methods", "ERM", "conditional", "ciddg", "coral"],
    )
    said = done.stderr.splitlines()
    assert "too few sites for conditional, ciddg, coral, which" in said[-1] and len(said) == len(set(said))
    assert sum(line.startswith("job") for line in said) == 7 and len(reading.finished("runs")) == 4
    assert "parameters" in (reading.finished("runs")[0] / "summary.txt").read_text() and "parameters" not in done.stderr
    with pytest.raises(Error, match="too few sites for irm"):
        sweep.main([*flags, "--methods", "irm"])


def test_a_method_that_needs_domains_refuses_one_source_with_an_error_of_its_own(train):
    for method in "conditional", "ciddg", "irm", "coral", "dctn", "dica":
        with pytest.raises(runner.TooFewDomains):
            train(method, exclude=["0", "30"])
    assert result(train("constant", exclude=["0", "30"]))["target_accuracy"] is not None


@pytest.mark.parametrize("theirs, ours", [("test_env", "target"), ("algorithm", "method"), ("data_dir", "data-root")])
def test_domainbeds_flags_are_answered_with_ours(theirs, ours, capsys):
    for main in sweep.main, lambda flags: runner.main(baselines.__name__, flags):
        with pytest.raises(SystemExit):
            main([f"--{theirs}", "0"])
        assert f"did you mean --{ours}?" in capsys.readouterr().err


def test_a_script_takes_erm_and_names_the_file_of_another_method(capsys):
    runner.main(baselines.__name__, ["--method", "ERM", "--print-settings"])
    assert "unconditional" in capsys.readouterr().out
    for name, remedy in ("coral", "coral.py --method coral"), ("ciddg", "ciddg.py"), ("nope", "choose from uncond"):
        with pytest.raises(SystemExit, match=remedy):
            runner.main(baselines.__name__, ["--method", name])


@pytest.mark.parametrize(
    "flags, validation, test",
    [
        ("", 0, 0),
        ("--grid lr=1e-3,1e-2", 0, 0),
        ("--selection oracle", 0, 0),
        ("--validation 0.2", 0.2, 0),
        ("--test 0.2", 0, 0.2),
        ("--search 2", 0.1, 0),
        ("--selection validation-loss", 0.1, 0),
        ("--selection validation-accuracy", 0.1, 0),
        ("--methods erm swad", 0.1, 0),
        ("--methods erm svm", 0.1, 0),
        ("--targets none", 0.1, 0.1),
        ("--exclude b c", 0.1, 0.1),
        ("--dataset given", 0.1, 0.1),
        ("--dataset pacs", 0.1, 0.1),
    ],
)
def test_on_own_data_every_source_image_trains_unless_something_reads_the_others(flags, validation, test, capsys):
    for root in "set", "given/train", "given/test":
        tree(Path(root), n=2)
    for job in commands(capsys, "--dataset", "set", *flags.split()):
        shares = [float(job[job.index(flag) + 1]) if flag in job else 0.1 for flag in ("--validation", "--test")]
        assert shares == [validation, test]


SMALL = "--dataset set --methods erm --backbone digits-small --image-size 8 --steps 2 --batch-size 12"


def test_a_question_comes_once_and_before_any_job(capsys):
    cases._tree("set", "abc")
    for file in Path("set").glob("a/*/*.png"):
        Image.open(file).save(Path("set", "b", file.parent.name, f"copy{file.stem}.jpg"), quality=95)
    with pytest.raises(console.Ask, match="look like images of the target"):
        sweep.main(SMALL.split())
    assert "job 1" not in capsys.readouterr().err


def test_data_that_changes_during_a_sweep_gets_no_verdict(monkeypatch, capsys):
    tree(Path("set"))
    run_all = workers.run_all

    def run_and_edit(*given, **options):
        outcomes = run_all(*given, **options)
        Path("set/a/cat/0-0.png").rename("set/a/dog/0-0.png")
        return outcomes

    monkeypatch.setattr(workers, "run_all", run_and_edit)
    with pytest.raises(Error, match="changed during this sweep"):
        sweep.main(SMALL.split())
    assert capsys.readouterr().out == ""


def test_a_job_that_another_sweep_is_running_is_waited_for(monkeypatch):
    job = sweep.Job("erm", [], "unconditional", dict(dataset="digits", steps=1, image_size=8))
    folder = job.train("cpu")
    result_file = (folder / "result.json").rename("result.json")
    waited = []
    with ExitStack() as other_sweep:
        other_sweep.enter_context(files.lock(folder / "run"))

        def finish_meanwhile(busy):
            waited.append(busy.path)
            result_file.rename(folder / "result.json")
            other_sweep.close()

        monkeypatch.setattr(files.Busy, "wait", finish_meanwhile)
        assert job.train("cpu") == folder and waited == [folder / "run"]
