import os
import shlex
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import ROOT, python, result, tree

from nanodg import Error, baselines, runner, settings, sweep
from nanodg.runs import opening, registry, workers


def commands(capsys, *flags):
    sweep.main([*flags, "--print"])
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def test_a_sweep_goes_on_past_a_failure_and_skips_what_is_finished():
    flags = "--dataset digits --methods unconditional --steps 3 --optimiser sgd --grid lr=1e30,0.01"
    done = python(ROOT / "sweep.py", *flags.split(), check=False)
    (folder,) = opening.finished("runs")
    assert done.returncode == 1 and "1 of 2 jobs failed" in done.stderr and "--lr 1e+30" in done.stderr.splitlines()[-1]
    assert f"| unconditional | {result(folder)['target_accuracy']:.2f} (1)" in done.stdout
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
    assert result(opening.finished("runs")[0])["target"] == target and not os.path.exists("executed")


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


def test_each_gpu_has_one_job_at_a_time(monkeypatch):
    started, all_started = [], threading.Barrier(3, timeout=60)

    class Worker:
        def __init__(self, gpu, threads):
            started.append(gpu)

        def run(self, job):
            all_started.wait()  # it breaks unless three jobs run at once
            return job.method

        def close(self):
            return 0

    monkeypatch.setattr(workers.devices, "gpus", lambda: [0, 1, 2])
    monkeypatch.setattr(workers, "Worker", Worker)
    slots = workers.device_slots("auto")
    assert slots == ["cuda:0", "cuda:1", "cuda:2"] and workers.device_slots("cuda:1") == ["cuda:1"]
    assert workers.run_all([sweep.Job(name, [], name, {}) for name in "abcdef"], slots) == list("abcdef")
    assert sorted(started) == slots


def test_jobs_that_share_a_device_run_at_once_and_share_its_threads(monkeypatch):
    started, all_started = [], threading.Barrier(4, timeout=60)

    class Worker:
        def __init__(self, gpu, threads):
            started.append((gpu, threads))

        def run(self, job):
            all_started.wait()
            return job.method

        def close(self):
            return 0

    monkeypatch.setattr(workers.devices, "gpus", lambda: [0, 1])
    monkeypatch.setattr(workers, "Worker", Worker)
    monkeypatch.setattr(workers.torch, "get_num_threads", lambda: 9)
    workers.run_all([sweep.Job(name, [], name, {}) for name in "abcd"], workers.device_slots("auto", 2))
    assert sorted(started) == [("cuda:0", 2), ("cuda:0", 2), ("cuda:1", 2), ("cuda:1", 2)]


@pytest.mark.skipif(os.name != "posix", reason="SIGTERM")
def test_a_stopped_sweep_saves_its_job_and_starts_no_other():
    command = [sys.executable, ROOT / "sweep.py", "--dataset", "digits", "--steps", "100000", "--seeds", "0", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(Path().glob("runs/*/*/*/config.json")):
            time.sleep(0.1)
        time.sleep(1)
        process.terminate()
        said = process.stderr.read()
    assert process.returncode == 143 and "stopped and saved" in said and "job 2" not in said
    assert len(list(Path("runs").rglob("checkpoint.bin"))) == 1


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGKILL")
def test_a_killed_job_costs_only_itself_and_the_others_share_a_process(capsys):
    hook = "    open('pids', 'a').write(f'{os.getpid()} ')\n"
    hook += "    if s.seed == 2:\n        os.kill(os.getpid(), 9)\n"
    text = (ROOT / "examples" / "coral.py").read_text("utf-8").replace("import torch\n", "import os, torch\n")
    Path("mine.py").write_text(text.replace("    run.need_domains()\n", hook), "utf-8")
    with pytest.raises(Error, match="1 of 4 jobs failed"):
        sweep.main(
            [
                "--dataset",
                "digits",
                "--steps",
                "2",
                "--image-size",
                "8",
                "--methods",
                "mine.py",
                "--seeds",
                "0",
                "1",
                "2",
                "3",
            ]
        )
    assert "job 3 was killed by SIGKILL" in capsys.readouterr().err
    first, second, third, fourth = Path("pids").read_text().split()
    assert first == second == third != fourth and len(opening.finished("runs")) == 3


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGKILL")
def test_a_killed_worker_leaves_no_semaphore_for_python_to_warn_of():
    text = (ROOT / "examples" / "coral.py").read_text("utf-8").replace("import torch\n", "import os, torch\n")
    hook = "    from nanodg import console\n    console.say('a note')\n    os.kill(os.getpid(), 9)\n"
    Path("mine.py").write_text(text.replace("    run.need_domains()\n", hook), "utf-8")
    said = python(ROOT / "sweep.py", "--dataset", "digits", "--methods", "mine.py", check=False).stderr
    assert "a note" in said and "killed by SIGKILL" in said
    assert "semaphore" not in said


def test_ctrl_c_in_a_job_stops_the_sweep_although_its_own_handler_has_not_run(monkeypatch):
    """On Windows, Ctrl-C reaches the job, and does not wake the sweep's waiting thread."""
    started = []

    class Interrupted:
        def __init__(self, device, threads):
            started.append(device)

        def run(self, job):
            return None

        def close(self):
            return 130

    monkeypatch.setattr(workers, "Worker", Interrupted)
    monkeypatch.setattr(workers.multiprocessing, "active_children", list)
    with pytest.raises(SystemExit, match="130"):
        workers.run_all([sweep.Job(name, [], name, {}) for name in "abc"], ["cpu"])
    assert started == ["cpu"]


def test_with_two_sites_it_says_once_what_needs_three_and_prints_a_line_for_each_job(tmp_path):
    flags = ["--dataset", str(tree(tmp_path / "set", "ab")), "--backbone", "digits-small", "--image-size", "8"]
    done = python(
        ROOT / "sweep.py",
        *flags,
        *["--steps", "1", "--seeds", "0", "1", "--methods", "ERM", "conditional", "ciddg", "coral"],
    )
    said = done.stderr.splitlines()
    assert "too few sites for conditional, ciddg, coral, which" in said[0] and len(said) == len(set(said)) <= 7
    assert sum(line.startswith("job") for line in said) == len(opening.finished("runs")) == 4
    assert "parameters" in (opening.finished("runs")[0] / "summary.txt").read_text() and "parameters" not in done.stderr
    with pytest.raises(Error, match="too few sites for irm"):
        sweep.main([*flags, "--methods", "irm"])


def test_the_plan_knows_which_methods_need_domains():
    free = set()
    for name in [*registry.methods(), *registry.EXAMPLES]:
        module, method = registry.find(name)
        if not runner.needs_domains(module, settings.resolve(module, {"method": method})):
            free.add(name)
    assert free == set(
        [
            "unconditional",
            "wide",
            "deep",
            "self-modulated",
            "deep-all",
            "mcd",
            "svm",
            "kda",
            "mixup",
            "mixstyle",
            "swad",
        ]
    )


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
