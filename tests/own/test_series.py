"""Files whose names share a beginning: many series are subjects, and a few may be kinds."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from helpers import closing_table, deal, own, picture, result

from nanodg import console
from nanodg.datasets.table import Row
from nanodg.own import series


def rows_of(names, site="a", label="x"):
    return [Row(name, site, label, name, content=f"{site}/{label}/{name}") for name in names]


@pytest.mark.parametrize(
    "names, beginnings",
    [
        ("hole_1.png hole_2.png dent_1.png dent_2.png", ["hole", "hole", "dent", "dent"]),
        ("hole1.png hole2.png dent1.png dent2.png", ["hole", "hole", "dent", "dent"]),
        ("p1/a.png p1/b.png p12/a.png p12/b.png", ["p1", "p1", "p12", "p12"]),
        ("IMG_p1_left_1.png IMG_p1_right.png IMG_p2_left.png IMG_p2_up.png", ["img p1"] * 2 + ["img p2"] * 2),
        ("12a.png 12b.png 13a.png 13b.png", ["12", "12", "13", "13"]),
        ("IMG_0001.jpg IMG_0002.jpg IMG_0013.jpg", []),
        ("120.png 121.png 130.png", []),
        ("ab_cd.png ef_gh.png", []),
    ],
)
def test_a_series_is_the_first_word_that_differs(names, beginnings):
    assert list(series.of(rows_of(names.split())).values()) == beginnings


def generated(seed, fewest, most):
    """Each site has the same series, of very different sizes. Returns each series' sides at each site."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 60, rng.integers(fewest, most + 1))
    rows = []
    for site in "abcd"[: rng.integers(1, 5)]:
        rows += rows_of([f"kind{k}_{i:03}.png" for k, size in enumerate(sizes) for i in range(size)], site)
        rows += rows_of([f"{i}.png" for i in range(100)], site, "other")
    sides = defaultdict(Counter)
    for row, side in zip(rows, deal(rows), strict=True):
        sides[row.domain, row.name.partition("_")[0] if row.label == "x" else ""][side] += 1
    return sizes, sides


def test_with_a_few_series_every_one_trains_and_none_is_tested():
    for seed in range(60):
        sizes, sides = generated(seed, 2, 9)
        for k, size in enumerate(sizes):
            counts = sum((found for (_, name), found in sides.items() if name == f"kind{k}"), Counter())
            assert counts["train"] >= (0.6 * counts.total() if size >= 20 else 1), seed
        assert not any(found["test"] for found in sides.values()), seed


def test_many_series_are_held_out_whole_whatever_their_size_and_differently_at_each_site():
    held_out, everywhere = [], 0
    for seed in range(60):
        sizes, sides = generated(seed, 10, 30)
        assert all(len(found) == 1 for (_, name), found in sides.items() if name), seed
        for k, size in enumerate(sizes):
            at_sites = [found["train"] == 0 for (_, name), found in sides.items() if name == f"kind{k}"]
            held_out += [size] * sum(at_sites)
            everywhere += len(at_sites) > 2 and all(at_sites)
    assert np.mean(held_out) > 22 and everywhere < 0.02 * len(held_out)  # the mean size is 30


def test_a_few_stray_series_train_and_leave_the_in_domain_accuracy_alone():
    rows = rows_of([f"{i}.png" for i in range(100)] + ["copy_1.png", "copy_2.png", "scan_1.png", "scan_2.png"])
    sides = deal(rows)
    assert sides.count("test") >= 8 and "test" not in sides[100:]


def videos(sites):
    for m, j, video, frame in np.ndindex(len(sites), 2, 4, 10):
        Path("set", sites[m], f"class{j}").mkdir(parents=True, exist_ok=True)
        picture([m, j, video, frame], j).save(f"set/{sites[m]}/class{j}/video{j}{video}_{frame}.png")
    return "set"


def test_a_run_whose_only_estimate_may_leak_asks_and_each_answer_works(train):
    with pytest.raises(console.Ask, match="class0 come in a few series .video00, video01") as asked:
        train("unconditional", **own(videos("a"), None))
    assert [offer.flags for offer in asked.value.offers] == [{"--series": ["groups"]}, {"--series": ["kinds"]}]
    assert not Path("runs").exists()
    groups, kinds = (train("unconditional", **own("set", None, series=answer)) for answer in ("groups", "kinds"))
    lines = [line.split(",") for line in (groups / "split.csv").read_text().split()[1:]]
    assert len({(line[0].partition("_")[0], line[3]) for line in lines}) == 8
    assert result(groups)["in_domain_estimate"]["trials"] == pytest.approx(2)
    assert result(kinds)["in_domain_estimate"]["groups"] == 0


def test_with_a_target_the_in_domain_accuracy_is_left_out_and_the_run_says_why(train):
    folder = train("unconditional", **own(videos("abc")))
    assert result(folder)["in_domain_accuracy"] is None and result(folder)["target_accuracy"] is not None
    assert "no in-domain accuracy" in (folder / "summary.txt").read_text() and "-" in closing_table(folder)
    assert "--series groups" in (folder / "summary.txt").read_text()
