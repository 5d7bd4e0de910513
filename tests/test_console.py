"""Progress bars."""

import io

from nanodg import console


def test_one_slow_step_does_not_throw_the_time_left(monkeypatch):
    monkeypatch.setattr("sys.stderr", io.StringIO())
    with console.progress("training", 200) as bar:
        clock = [bar.start_t]
        bar._time = lambda: clock[0]
        for seconds in [10] * 99 + [110]:
            clock[0] += seconds
            bar.update()
        assert "100/200, 18:20 left" in str(bar)  # 100 steps at the mean of 11 seconds


def test_a_bar_inside_another_writes_plain_lines_to_a_log(capsys):
    with console.progress("training", 2), console.progress("scoring", 5) as inner:
        inner.refresh()
    assert capsys.readouterr().err == "scoring: 0/5, ? left\n"
