import hashlib
import http.server
import io
import json
import os
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pyarrow
import pytest
from helpers import load, tree
from huggingface_hub import constants, file_download
from pyarrow import parquet

from nanodg import Error, data, download, files
from nanodg.datasets import archives, catalogue

CONTENT = b"PK" + np.random.default_rng(0).bytes(50_000)
MD5 = "md5:" + hashlib.md5(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """Serves `files`. `script` says how each request in turn goes wrong, and `ranges` keeps where each started."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer_as_the_hub(with_body=False)

        def answer_as_the_hub(self, with_body=True):
            path = self.path.partition("?")[0]
            name = path.partition("/resolve/")[2].partition("/")[2]
            listing = [dict(type="file", path=name, size=len(data), oid="0" * 40) for name, data in server.hub.items()]
            content = json.dumps(listing).encode() if "/tree/" in path else server.hub.get(name)
            if content is None:
                return self.send_error(404)
            server.hub_requests += [path] * with_body
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()
            self.wfile.write(content * with_body)

        def do_GET(self):
            if "/datasets/" in self.path:
                return self.answer_as_the_hub()
            fault = server.script.pop(0) if server.script else ""
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            server.ranges.append(start)
            assert "Authorization" not in self.headers
            content = b"\n<!DOCTYPE html><p>Quota" if fault == "html" else server.files.get(self.path[1:])
            start *= fault not in ("no ranges", "html")
            if content is None or fault == "503" or start >= len(content):
                return self.send_error(404 if content is None else 503 if fault else 416)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
            self.end_headers()
            body = content[start:][::-1] if fault == "wrong" else content[start:]
            self.wfile.write(body[:10_000] if fault in ("cut", "stall") else body)
            if fault == "stall":
                over.wait(30)

        def log_message(self, *_):
            pass

    server, over = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    server.files, server.script, server.ranges = {"file": CONTENT}, [], []
    server.url = f"http://127.0.0.1:{server.server_port}/"
    server.hub, server.hub_requests = {}, []
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub = huggingface_hub.HfApi(endpoint=server.url[:-1], token=False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    over.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "script, ranges",
    [
        ([], [0]),
        (["cut"] * 4, [0, 10_000, 20_000, 30_000, 40_000]),
        (["cut", "no ranges"], [0, 10_000]),
        (["stall"], [0, 10_000]),
    ],
)
def test_a_broken_download_is_tried_again_from_where_it_stopped(server, script, ranges, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1.0 if "stall" in script else 30)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")  # the server checks that it stays here
    server.script = list(script)
    assert download.fetch([server.url + "file"], Path("got"), MD5).read_bytes() == CONTENT and server.ranges == ranges


@pytest.mark.parametrize("faults, resumed_at", [(["503"], 9_999), (["html"], 0), (["wrong"], 0)])
def test_the_next_command_goes_on_after_the_last_try(server, faults, resumed_at):
    server.script = ["cut", *faults]
    with pytest.raises(Error, match=server.url):
        download.fetch([server.url + "file"], Path("got"), MD5)
    assert not os.path.exists("got") and not server.script
    assert download.fetch([server.url + "file"], Path("got"), MD5).read_bytes() == CONTENT
    assert server.ranges[-1] == resumed_at


@pytest.mark.parametrize("fault, reason", [("html", "an HTML page"), ("wrong", "checksum is wrong")])
def test_bad_content_goes_to_the_next_address(server, fault, reason):
    server.script, urls = [fault], [server.url + "file", server.url + "absent"]
    with pytest.raises(Error, match=f"file: .*{reason}.*absent: .*404"):
        download.fetch(urls, Path("got"), MD5 if fault == "wrong" else None)
    assert not os.path.exists("got")
    server.script = [fault]
    assert download.fetch([*urls, server.url + "file"], Path("got"), MD5).read_bytes() == CONTENT


def serve_pacs(server, tmp_path, monkeypatch):
    tree(tmp_path / "made" / "kfold", catalogue.BENCHMARKS["pacs"].images, n=2)
    server.files["pacs"] = Path(shutil.make_archive("made", "zip", "made")).read_bytes()
    copies = tuple(catalogue.Remote("PACS.zip", None, (server.url + name,)) for name in ("absent", "pacs"))
    monkeypatch.setitem(catalogue.BENCHMARKS, "pacs", catalogue.BENCHMARKS["pacs"]._replace(copies=copies))


def test_jobs_that_start_together_fetch_once(server, tmp_path, monkeypatch, capsys):
    serve_pacs(server, tmp_path, monkeypatch)
    del server.files["file"]
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda _: load("pacs", "photo"), range(3)))
    assert {(splits.fingerprint, len(splits.target)) for splits in loaded} == {(loaded[0].fingerprint, 4)}
    assert "190 MB" in capsys.readouterr().err and len(server.ranges) <= 4  # three at most for the dead address
    assert len([path for path in tmp_path.rglob("unpacked/*") if path.is_dir()]) == 1


def test_a_read_only_root_sends_downloads_to_the_cache(server, tmp_path, monkeypatch):
    serve_pacs(server, tmp_path, monkeypatch)
    (tmp_path / "root").mkdir()

    def refuse(path):
        raise PermissionError(path)

    monkeypatch.setattr(Path, "touch", refuse)  # permissions would not stop an administrator
    assert len(load("pacs", "photo").target) == 4 and not list((tmp_path / "root").iterdir())


def as_parquet(paths, with_paths=False):
    """These files of a <domain>/<class>/<image> tree, as the hub's copies have them."""
    rows = []
    for path in paths:
        row = {"image": {"bytes": path.read_bytes(), "path": "same.png"}, "label": int(path.parent.name == "dog")}
        rows.append(
            row | ({"domain": 0, "image_path": "/".join(path.parts[-3:])} if with_paths else {"domain": path.parts[-3]})
        )
    about = json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})
    content = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows, metadata={"huggingface": about}), content)
    return content.getvalue()


def images_of(dataset, n):
    return sorted(tree(Path("made"), catalogue.BENCHMARKS[dataset].images, n=n).rglob("*.png"))


def domain_sizes(dataset):
    return [len(load(dataset, domain).target) for domain in catalogue.BENCHMARKS[dataset].images]


@pytest.mark.parametrize("name", ["data/train-0000{}-of-00003.parquet", "{}/0000.parquet", "PACS-00{}.zip"])
def test_a_domain_may_span_several_files(name, tmp_path):
    paths = images_of("pacs", 3)
    for k in range(3):
        file = tmp_path / "root" / "pacs" / name.format(k)
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            file.write_bytes(as_parquet(paths[8 * k :][:8]))
        else:
            with zipfile.ZipFile(file, "w") as archive:
                for path in paths[8 * k :][:8]:
                    archive.write(path)
    assert domain_sizes("pacs") == [6, 6, 6, 6]
    if "-of-" in name:
        file.unlink()
        with pytest.raises(Error, match="has 2 of the 3 train files"):
            load("pacs", "photo")


@pytest.mark.parametrize("dataset, repository", [("pacs", "flwrlabs/pacs"), ("officehome", "flwrlabs/office-home")])
def test_the_hubs_copy_is_fetched_whole_or_not_at_all(server, dataset, repository, tmp_path):
    paths = images_of(dataset, 3)
    server.hub = {f"data/train-0000{k}-of-00003.parquet": as_parquet(paths[k::3]) for k in range(3)} | {"run.py": b"x"}
    download_one = huggingface_hub.hf_hub_download

    def cut_short(repository, name, **options):
        if "00002-of" in name:
            raise ConnectionError("the line is down")
        return download_one(repository, name, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Error, match=f"{repository} .* the line is down"):
        patch.setattr(huggingface_hub, "hf_hub_download", cut_short)
        load(dataset, None)
    assert domain_sizes(dataset) == [6, 6, 6, 6]
    fetched = [path for path in server.hub_requests if "/resolve/" in path]
    assert len(fetched) == 3 and all(path.startswith(f"/datasets/{repository}/") for path in fetched)


FETCH_DOMAINNET = ["--dataset", "domainnet", "--weights", "none", "--image-size", "32"]


def test_domainnet_is_fetched_on_request_with_its_official_split(server, capsys):
    paths = images_of("domainnet", 3)
    for k, name in enumerate(["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]):
        server.hub[f"data/{name}.parquet"] = as_parquet(paths[k::3], with_paths=True)
    with pytest.raises(Error, match="python data.py --dataset domainnet"):
        load("domainnet", "real")
    assert not server.hub_requests
    for _ in range(2):
        data.main(FETCH_DOMAINNET)
    assert "domainnet: 18 training, 6 validation and 12 test images" in capsys.readouterr().out
    assert len(server.hub_requests) == 4 and not server.ranges


def test_a_copy_of_domainnet_gets_the_lists_that_it_lacks(server, tmp_path, monkeypatch, capsys):
    for domain in catalogue.BENCHMARKS["domainnet"].images:
        for part, numbers in ("train", (0, 1)), ("test", (2,)):
            rows = [f"{domain}/{name}/{j}-{k}.png {j}\n" for j, name in enumerate(("cat", "dog")) for k in numbers]
            server.files[f"{domain}_{part}.txt"] = "".join(rows).encode()
    monkeypatch.setattr(catalogue, "DOMAINNET_LISTS", server.url)
    tree(tmp_path / "root" / "domain_net", catalogue.BENCHMARKS["domainnet"].images, n=4)
    with pytest.raises(Error, match="checksum is wrong"):
        data.main(FETCH_DOMAINNET)
    checksums = {name: f"md5:{hashlib.md5(content).hexdigest()}" for name, content in server.files.items()}
    monkeypatch.setattr(catalogue, "DOMAINNET_LIST_CHECKSUMS", checksums)
    server.ranges.clear()
    data.main(FETCH_DOMAINNET)
    assert "18 training, 6 validation and 12 test images" in capsys.readouterr().out
    assert len(server.ranges) == 12 and not server.hub_requests


def test_a_file_in_use_is_not_blamed_on_the_archive(server, tmp_path, monkeypatch):
    serve_pacs(server, tmp_path, monkeypatch)
    replace, held = os.replace, []

    def as_on_windows(source, target):
        if held and held[0] in str(target):
            raise PermissionError(13, "The process cannot access the file")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(files, "PATIENCE", 0)
    for held[:] in ["PACS.zip"], ["unpacked"]:
        with pytest.raises(Error, match="open in another program") as error:
            load("pacs", "photo")
        assert "another copy" not in str(error.value)
    held.clear()
    assert len(load("pacs", "photo").target) == 4


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{tmp}/outside", "..\\outside", "a/C:outside"])
@pytest.mark.parametrize("form", ["zip", "tar"])
def test_an_archive_cannot_write_outside(name, form, tmp_path):
    name, archive = name.format(tmp=tmp_path), tmp_path / f"bad.{form}"
    if form == "zip":
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr(name, "x")
    else:
        with tarfile.open(archive, "w") as file:
            file.addfile(tarfile.TarInfo(name), io.BytesIO())
    with suppress(Error):  # the file is refused, or it is put inside
        archives.unpack([archive], tmp_path / "cache")
    (folder,) = [*(tmp_path / "cache").glob("unpacked/bad*"), tmp_path / "refused"][:1]
    assert all(path.is_relative_to(folder) for path in tmp_path.rglob("*outside"))


def test_an_archives_links_are_not_followed(tmp_path):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open("links.tar", "w") as file:
        file.addfile(link)
        file.addfile(tarfile.TarInfo("link/file"), io.BytesIO())
    with pytest.raises(Error, match="cannot unpack links.tar"):
        archives.unpack([Path("links.tar")], tmp_path / "cache")
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("form", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_a_damaged_archive_is_whole_or_stops(form, tmp_path):
    sound = Path(shutil.make_archive("made", form, tree(Path("set"), n=3))).read_bytes()
    expected = sorted(path.read_bytes() for path in Path("set").rglob("*.png"))
    stops = 0
    for k, place in enumerate(range(0, len(sound), 512 if form == "tar" else len(sound) // 20)):
        flipped = sound[:place] + bytes([sound[place] ^ 255]) + sound[place + 1 :]
        for kind, content in ("cut", sound[:place]), ("flipped", flipped):
            archive = Path(f"{kind}{k}{''.join(next(Path().glob('made.*')).suffixes)}")
            archive.write_bytes(content)
            try:
                found = sorted(path.read_bytes() for path in archives.unpack([archive], tmp_path / "c").rglob("*.png"))
            except Error:
                stops += 1
                continue
            has_checksum = (form, kind) != ("tar", "flipped")  # a plain tar file has none for its files' bytes
            assert found == expected if has_checksum else len(found) == len(expected), (kind, place)
    assert stops > 30


def test_a_python_without_tars_filter_refuses_it(tmp_path, monkeypatch):
    shutil.make_archive("made", "gztar", tree(Path("set"), n=1))
    monkeypatch.delattr(tarfile, "data_filter")
    with pytest.raises(Error, match="before 3.11.4.*unpack made.tar.gz yourself"):
        archives.unpack([Path("made.tar.gz")], tmp_path / "cache")


def test_a_zip_with_backslashes_keeps_its_folders(tmp_path):
    with zipfile.ZipFile("made.zip", "w") as file:
        file.writestr("photo\\", "")
        file.writestr("photo\\dog\\1.jpg", "x")
    assert (archives.unpack([Path("made.zip")], tmp_path / "cache") / "photo" / "dog" / "1.jpg").read_text() == "x"


def test_space_is_checked_before_a_zip_is_unpacked(tmp_path, monkeypatch):
    with zipfile.ZipFile("made.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("large.bmp", bytes(100_000))
    usage = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(files.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Error, match="unpacking made.zip needs"):
        archives.unpack([Path("made.zip")], tmp_path / "cache")


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "PACS.zip").write_text("<html>Quota exceeded")
    with pytest.raises(Error, match="cannot unpack .*PACS.zip.*get another copy"):
        load("pacs", "photo")
