"""The four benchmarks in each layout, on stand-in trees. With NANODG_DATA, the trees follow the real file lists."""

import gzip
import hashlib
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import REAL, load

from nanodg import Error
from nanodg.datasets import catalogue

LISTS = REAL / "lists" if REAL and (REAL / "lists").is_dir() else None
VLCS = {"Caltech101": "CALTECH", "LabelMe": "LABELME", "SUN09": "SUN", "VOC2007": "PASCAL"}
NUMBERS = {name: number for number, name in catalogue.VLCS_CLASSES.items()}
LAYOUTS = {  # the paths of the k-th file
    "pacs": {
        "DomainBed": lambda d, c, f, k: [f"PACS/{d}/{c}/{f}"],
        "unzipped": lambda d, c, f, k: [f"PACS/kfold/{d}/{c}/{f}"],
        "Dassl": lambda d, c, f, k: [f"pacs/images/{d}/{c}/{f}"],
        "TLlib": lambda d, c, f, k: [f"{d}/{c}/{f}"],
    },
    "vlcs": {
        "DomainBed": lambda d, c, f, k: [f"VLCS/{d}/{c}/{f}"],
        "Dassl": lambda d, c, f, k: [
            f"VLCS/{VLCS[d]}/{part}/{NUMBERS[c]}/{f}"
            for part in [["test"], ["full", "train"], ["full", "crossval"]][k % 3]
        ],
    },
    "officehome": {
        "DomainBed": lambda d, c, f, k: [f"office_home/{d.replace('_', ' ')}/{c}/{f}"],
        "Dassl-DG": lambda d, c, f, k: [f"office_home_dg/{d.lower()}/{'val' if k % 9 else 'train'}/{c}/{f}"],
        "TLlib": lambda d, c, f, k: [f"office-home/{d}/{c}/{f}"],
    },
}


def listed(dataset):
    """(domain, class, file) of each image."""
    if not LISTS:
        domains = catalogue.BENCHMARKS[dataset].images
        return [(d, c, f"{k}.jpg") for d in domains for c in NUMBERS for k in range(4)]
    rows = [
        row.split()
        for path in sorted((LISTS / dataset).glob("*_test_kfold.txt" if dataset == "pacs" else "*.txt"))
        for row in path.read_text().splitlines()
        if row.strip()
    ]
    if dataset == "vlcs":
        return [(*row[1].split("/")[1:3], f"{k}-{Path(row[0]).name}") for k, row in enumerate(rows)]
    return [tuple("_".join(row[:-1]).split("/")[-3:]) for row in rows]


def plant(root, paths):
    """Each file's pixels follow from its key, so different files are never copies."""
    for folder in {os.path.dirname(path) for path in paths}:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for path, key in paths.items():
        (root / path).write_bytes(b"P6 2 2 255 " + hashlib.md5(repr(key).encode()).digest()[:12])


def essence(splits):
    parts = [
        sorted(Counter(zip(p.d, p.y, strict=True)).items()) for p in (splits.train, splits.validation, splits.test)
    ]
    return splits.fingerprint, splits.classes, splits.domains, parts, list(np.bincount(splits.target.y))


@pytest.mark.parametrize("dataset", LAYOUTS)
def test_every_layout_gives_the_same_labels_and_splits(dataset, tmp_path, capsys):
    files = listed(dataset)
    target = list(catalogue.BENCHMARKS[dataset].images)[-1]

    def read(name, chosen):
        layout = LAYOUTS[dataset][name]
        plant(tmp_path / name, {path: file for k, file in enumerate(chosen) for path in layout(*file, k)})
        splits = load(dataset, target.lower(), data_root=name)
        shutil.rmtree(tmp_path / name)
        return splits

    some = files[::10] if LISTS else files
    seen = [essence(read(name, some)) for name in LAYOUTS[dataset]]
    assert all(other == seen[0] for other in seen)
    capsys.readouterr()
    splits = read("DomainBed", files)
    assert Counter(splits.classes[j] for j in splits.target.y) == Counter(c for d, c, _ in files if d == target)
    assert sum(map(len, (splits.train, splits.validation, splits.test, splits.target))) == len(files)
    assert ("the benchmark has" in capsys.readouterr().err) == (not LISTS)


def domainnet_lists():
    """A part of each list: two files of each class, with their official labels."""
    lists = {}
    for domain in catalogue.BENCHMARKS["domainnet"].images:
        for part in "train", "test":
            if not LISTS:
                names = ["aircraft_carrier", "cello", "cell_phone", "The_Eiffel_Tower", "train", "t-shirt"]
                lists[domain, part] = [
                    (f"{domain}/{c}/{part}{k}.jpg", j) for j, c in enumerate(names) for k in range(2)
                ]
                continue
            path = LISTS / "domainnet" / f"{domain}_{part}.txt.gz"
            text = gzip.decompress((path if path.exists() else path.with_name(f"{domain}_test.txt.gz")).read_bytes())
            rows = [row.split() for row in text.decode().splitlines()]
            ends = {int(j): name for name, j in rows}.items(), {int(j): name for name, j in rows[::-1]}.items()
            renamed = {(name if path.exists() else name.replace(".", "-train."), j) for end in ends for j, name in end}
            lists[domain, part] = sorted(renamed)
    return lists


def test_domainnet_has_its_official_labels_and_split(tmp_path, capsys):
    lists, seen = domainnet_lists(), []
    official = dict(sorted({(j, name.split("/")[1]) for rows in lists.values() for name, j in rows}))
    for top, sub in ("domainnet", "splits"), ("DomainNet", "image_list"), ("domain_net", ""):
        root = tmp_path / f"root-{sub}" / top
        plant(root, {name: name for rows in lists.values() for name, _ in rows} | {"real/cello/a-duplicate.jpg": 0})
        (root / sub).mkdir(exist_ok=True)
        for (domain, part), rows in lists.items():
            (root / sub / f"{domain}_{part}.txt").write_text("".join(f"{name} {j}\r\n" for name, j in rows))
        seen.append(essence(splits := load("domainnet", "painting", data_root=str(root.parent))))
    assert seen[0] == seen[1] == seen[2] and splits.classes == list(official.values())
    assert len(splits.classes) == (345 if LISTS else 6)
    assert sorted(splits.target.y) == sorted(j for _, j in lists["painting", "test"])
    assert len(splits.unlabelled) == len(lists["painting", "train"])
    for part, count in ("test", len(splits.test)), ("train", len(splits.train) + len(splits.validation)):
        assert count == sum(len(lists[domain, part]) for domain in splits.domains)
    capsys.readouterr()
    for path in root.glob("*.txt"):  # as DomainBed leaves it
        path.unlink()
    unofficial = load("domainnet", "painting", data_root=str(root.parent))
    assert unofficial.classes == splits.classes and (splits.name, unofficial.name) == (
        "domainnet",
        "domainnet-unofficial",
    )
    assert "runs as domainnet-unofficial" in capsys.readouterr().err


def small_pacs(root):
    files = [
        (d, c, f"{k}.jpg") for d in catalogue.BENCHMARKS["pacs"].images for c in ("dog", "horse") for k in range(5)
    ]
    plant(root / "PACS" / "kfold", {"/".join(file): file for file in files})
    return files


@pytest.mark.parametrize("form", ["zip", "gztar", "parquet", "a zip for each domain"])
def test_archives(form, tmp_path):
    files, root = small_pacs(tmp_path / "plain"), tmp_path / "root"
    root.mkdir()
    folder = tmp_path / "plain" / "PACS"
    if form == "parquet":
        import pyarrow
        from pyarrow import parquet

        content = {file: folder.joinpath("kfold", *file).read_bytes() for file in files}
        rows = [
            {"image": {"bytes": content[d, c, f], "path": f}, "domain": d, "label": int(c == "horse")}
            for d, c, f in files
        ]
        about = json.dumps({"info": {"features": {"label": {"names": ["dog", "horse"]}}}})
        parquet.write_table(pyarrow.Table.from_pylist(rows, metadata={"huggingface": about}), root / "pacs.parquet")
    elif " " in form:
        for domain in catalogue.BENCHMARKS["pacs"].images:
            shutil.make_archive(root / "pacs" / domain, "zip", folder / "kfold", domain)
    else:
        shutil.make_archive(root / "PACS", form, folder)
    before = sorted(root.rglob("*"))
    assert essence(load("pacs", "photo")) == essence(load("pacs", "photo", data_root="plain"))
    assert sorted(root.rglob("*")) == before  # the data root may be read-only


def test_a_missing_domain_is_named(tmp_path):
    small_pacs(tmp_path / "root")
    shutil.rmtree(tmp_path / "root" / "PACS" / "kfold" / "sketch")
    with pytest.raises(Error, match="lacks sketch.*--exclude"):
        load("pacs", "photo")
    assert load("pacs", "photo", exclude=["sketch"]).domains == ["art_painting", "cartoon"]


@pytest.mark.parametrize("dataset", ["mnist", *catalogue.BENCHMARKS])
def test_a_missing_dataset_says_what_to_put_where(dataset, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the hub's client waits between its tries
    with pytest.raises(Error, match="(?s)is not in .*root or .*user-cache.*Put .*--data-root") as error:
        load(dataset, None)
    assert ("could not fetch" in str(error.value)) == (dataset != "domainnet")  # 18 GB are fetched only on request
