"""`make gpu-check` around its steps. The steps themselves are too slow for a test; FLAGS=--cpu runs them."""

import json
import runpy
from pathlib import Path

import pytest
from helpers import ROOT

from nanodg import Error
from nanodg.training import devices


@pytest.fixture
def check():
    return runpy.run_path(str(ROOT / "benchmarks" / "gpu_check.py"))


def test_without_a_card_it_says_so_and_fails(check, monkeypatch):
    monkeypatch.setattr(devices, "gpus", list)
    with pytest.raises(Error, match="no CUDA card.*FLAGS=--cpu"):
        check["main"](["--record", "record.md"])
    assert not Path("record.md").exists()


def test_it_goes_on_past_a_failure_and_a_hang_and_records_no_path(check):
    check["STEPS"].clear()
    check["STEPS"].update(
        hangs=(lambda bench: bench.run("-c", "import time; time.sleep(600)"), 0.01),
        fails=(lambda bench: bench.run("-c", f"raise SystemExit({str(ROOT / 'ciddg.py')!r})"), 60),
        works=(lambda bench: bench.run("-c", "print('fine')"), 60),
    )
    with pytest.raises(Error, match="1 of 3 steps failed"):
        check["main"](["--cpu", "--record", "new/record.md"])
    record = Path("new/record.md").read_text("utf-8")
    assert all(words in record for words in ("not finished", "status 1", "ciddg.py", "passed", "fine"))
    assert str(ROOT) not in record


def test_false_reference_logits_fail(check, finished):
    folder = finished("conditional")
    check["check_reference_logits"](folder)
    figures = json.loads((folder / "result.json").read_text())
    figures["reference_logits"][0][0] += 0.1
    (folder / "result.json").write_text(json.dumps(figures))
    with pytest.raises(Error, match="differ from the CPU's by 0.1"):
        check["check_reference_logits"](folder)


def test_what_a_machine_cannot_do_is_skipped(check, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    monkeypatch.setenv("CXX", "no-such-compiler")
    for name in [
        name for name, (step, _) in check["STEPS"].items() if step.__name__ not in ("resume", "compile_loops")
    ]:
        del check["STEPS"][name]
    assert [outcome.verdict[:8] for outcome in check["run_steps"]("cpu")] == ["skipped:"] * 2
