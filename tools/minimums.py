"""Prints pip's constraints for the oldest release series that pyproject.toml allows of each dependency."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["deep"]:
    versions, separator, platforms = requirement.partition(";")
    name, minimum, *_ = re.split(">=|,", versions)
    print(f"{name}=={minimum}.*{separator}{platforms}")
