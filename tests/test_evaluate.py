import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from nanodg import evaluate
from nanodg.compare import comparison, grouping

LOG = [
    dict(step=1, validation_accuracy=80, validation_loss=0.2, target_accuracy=61),
    dict(step=2, validation_accuracy=90, validation_loss=0.4, target_accuracy=62),
    dict(step=3, validation_accuracy=85, validation_loss=0.5, target_accuracy=73),
]


def write(method="erm", target="a", seed=0, accuracy=62.0, settings=None, **others):
    folder = Path("runs", f"{len(list(Path().glob('runs/*')))}-seed0-0123456789")
    folder.mkdir(parents=True)
    figures = dict(format=1, dataset="set", method=method, preset="quick", target=target, seed=seed, backbone="net")
    figures |= dict(target_accuracy=accuracy, validation_accuracy=90, in_domain_accuracy=95, sees_target=False)
    figures |= dict(oracle_target_accuracy=73)
    figures |= dict(targets=["a", "b"], fingerprint="f", settings={"method": method} | (settings or {}))
    (folder / "result.json").write_text(json.dumps(figures | others))
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in LOG))
    return folder


def tables(**options):
    return comparison.make_tables(grouping.read(["runs"]), **options)


@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_intervals_agree_with_scipy(n):
    values = np.random.default_rng(n).normal(80, 3, n)
    mean, half = evaluate.interval(list(values))
    assert (mean - half, mean + half) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_worked_intervals():
    assert evaluate.interval([1, 2, 3]) == pytest.approx((2, 4.302653 / 3**0.5)) and evaluate.interval([5]) == (5, None)


@pytest.mark.parametrize("rule, step", [("validation-loss", 1), ("validation-accuracy", 2), ("oracle", 3)])
def test_selection_rules(rule, step):
    write()
    (table,) = tables(rule=rule)
    assert evaluate.select(LOG, rule)["step"] == step and table.rows["erm"][0][0] == LOG[step - 1]["target_accuracy"]
    assert ("ORACLE" in table.title) == (rule == "oracle")
