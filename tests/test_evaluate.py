import numpy as np
import pytest
from scipy import stats

from nanodg import evaluate


@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_intervals_agree_with_scipy(n):
    values = np.random.default_rng(n).normal(80, 3, n)
    mean, half = evaluate.interval(list(values))
    assert (mean - half, mean + half) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_worked_intervals():
    assert evaluate.interval([1, 2, 3]) == pytest.approx((2, 4.302653 / 3**0.5)) and evaluate.interval([5]) == (5, None)
