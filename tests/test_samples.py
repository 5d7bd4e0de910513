"""The sheet of sample images."""

from pathlib import Path

from helpers import picture, tree
from PIL import Image

from nanodg import data
from nanodg.reports import samples

TWO, THREE = ["cat", "dog"], ["cat", "dog", "fox"]


def test_the_sheet_shows_each_domains_classes_as_the_model_gets_them(monkeypatch, capsys):
    monkeypatch.chdir(tree(Path("set"), n=3))
    for path in Path("b/dog").iterdir():
        Image.new("RGB", (40, 30), (255, 0, 255)).save(path)
    captions = []
    draw_cell = samples._draw_cell
    monkeypatch.setattr(samples, "_draw_cell", lambda *a: captions.append(a[1]) or draw_cell(*a))
    for _ in range(2):  # the second time, the sheet lies inside the dataset
        data.main(["--dataset", ".", "--image-size", "16", "--weights", "none"])
    assert [(cell.domain, cell.label, len(cell.members)) for cell in captions[6:]] == [
        (d, c, 3) for c in TWO for d in "abc"
    ]
    sheet = Image.open("runs/set/samples.png").convert("RGB")
    assert {colour: n for n, colour in sheet.getcolors(2**24)}[255, 0, 255] > 3 * 100**2


def test_many_classes_get_pages(monkeypatch):
    for j in range(345):
        for site in "ab":
            Path("set", site, f"class {j}").mkdir(parents=True)
            picture([j, ord(site)], size=8).save(Path("set", site, f"class {j}", "0.png"))
    pages = []
    monkeypatch.setattr(samples, "_page", lambda path, title, cells, *_: pages.append(cells))
    data.main(["--dataset", "set", "--image-size", "8", "--weights", "none"])
    assert [len(cells) for cells in pages] == [180, 180, 180, 150]
