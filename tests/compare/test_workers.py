"""The processes that run a sweep's jobs."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import ROOT, own, python, same_weights, tree

from nanodg import Error, sweep
from nanodg.compare import jobs, workers
from nanodg.own import dealing
from nanodg.runs import reading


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
    assert first == second == third != fourth and len(reading.finished("runs")) == 3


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


def test_a_worker_reads_and_splits_a_dataset_once_and_gives_what_the_command_gives(train, monkeypatch):
    flags = own(str(tree(Path("set"))), backbone="digits-small", steps=2, batch_size=12, precision="float32")
    alone = train("unconditional", seed=1, out="alone", **flags)
    calls, split = [], dealing.split
    monkeypatch.setattr(dealing, "split", lambda *given: calls.append(given) or split(*given))
    jobs.dataset.cache_clear()
    folders = [sweep.Job("erm", [], "unconditional", flags | {"seed": seed}).train("cpu") for seed in (0, 1)]
    assert len(calls) == 1 and same_weights(folders[1], alone)
