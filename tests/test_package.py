"""nanoDG as it is installed, and as it is extended."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, clone_of_the_code, python, tree

from nanodg.runs import reading

PIP = "-m", "pip", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_installed_beside_another_evaluate(way):
    clone = clone_of_the_code()
    if way == "wheel":
        python(*PIP, "wheel", *OFFLINE, clone, cold=True)
        (source,) = Path().glob("*.whl")
        names = {name for name in zipfile.ZipFile(source).namelist() if ".dist-info/" not in name}
        package = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("nanodg/**/*.py")}
        package.add("nanodg/reports/published.csv")
        assert names == package | {f"nanodg/{path.name}" for path in ROOT.glob("*.py")}
    elif way == "sdist":
        python("-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=clone, cold=True)
        (source,) = Path().glob("*.tar.gz")
    else:
        for words in "init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test":
            subprocess.run(["git", *words.split()], cwd=clone, check=True)
        source = f"git+{clone.as_uri()}"
    python(*PIP, "install", *OFFLINE, "--target", "site", source, cold=True)
    for name in "evaluate", "data":
        Path("site", f"{name}.py").write_text("raise ImportError('another library')")
    command = ["nanodg.sweep", "--methods", "conditional"] if way == "git" else ["nanodg.conditional"]
    python(
        "-m",
        *command,
        "--dataset",
        "digits",
        "--steps",
        2,
        "--image-size",
        8,
        "--evaluations",
        1,
        env=os.environ | {"PYTHONPATH": "site"},
    )
    config = json.loads((reading.finished("runs")[0] / "config.json").read_text())
    assert config["module"] == "conditional" and config["commit"] is None  # so it was not the checkout that ran


def test_a_new_method_is_one_file(tmp_path):
    clone = clone_of_the_code()
    assert len(Path(shutil.copy(ROOT / "examples" / "coral.py", clone)).read_text().splitlines()) < 60
    tree(tmp_path / "set")
    flags = "--dataset set --targets c --backbone digits-small --image-size 8 --steps 4 --test 0.4"
    assert "| coral " in python(clone / "sweep.py", "--methods", "coral", *flags.split()).stdout
    (run,) = reading.finished("runs")
    assert reading.read_log(run)[-1]["coral"] > 0
    assert len(python(clone / "predict.py", run, "set/c").stdout.splitlines()) == 21
    assert "grad-cam.png" in python(clone / "analyze.py", run).stdout
