"""Finding run folders, and reading their JSON files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors

from nanodg import Error, console, files

FORMAT = 1
STAGING = ".fresh"  # the subfolder in which --fresh trains, while the old result is still in place


@contextmanager
def checked(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong while a run's file is read into an error that names the file."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        if console.is_out_of_memory(error):
            raise
        state = "damaged" if path.exists() else "missing"
        raise Error(f"{path} is {state}; restore it, or train the run again with --fresh") from error


def read_json(path: Path) -> dict[str, Any]:
    """config.json or result.json."""
    with checked(path):
        value = dict(json.loads(path.read_bytes()))
        if value["format"] > FORMAT:
            raise Error(f"{path} has format {value['format']}, from a later nanoDG; upgrade to open it")
        return value


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "log.jsonl"
    with checked(path):
        return [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]


def finished(path: str | Path) -> list[Path]:
    """The folders of the finished runs at or below a path."""
    path = Path(path).expanduser()
    if path.is_file():
        path = path.parent
    folders = [file.parent for file in sorted(path.rglob("result.json")) if file.parent == path or _is_ours(file)]
    if not folders:
        raise Error(f"no finished run in {path}; give a folder that has a result.json in it or below it")
    return folders


def _is_ours(file: Path) -> bool:
    """Other tools write a result.json too."""
    folder = file.parent
    return folder.name != STAGING and bool(files.RUN_NAME.search(folder.name) or b"sees_target" in file.read_bytes())


def unfinished(path: str | Path) -> list[Path]:
    """The folders of the runs at or below a path that have started and not finished."""
    started = [file.parent for file in sorted(Path(path).expanduser().rglob("config.json"))]
    started = [folder for folder in started if files.RUN_NAME.search(folder.name)]
    return [folder for folder in started if not (folder / "result.json").exists()]


def is_sound(model_file: Path, result: dict[str, Any]) -> bool:
    """Whether a run's model is there, and has the checksum of its result, if that has one."""
    return model_file.exists() and result.get("model_sha256") in (None, files.checksum(model_file))
