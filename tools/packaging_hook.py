"""Builds the root scripts into the package, so that an install adds no top-level `data` or `evaluate` module."""

from pathlib import Path

from setuptools.command.build_py import build_py


class BuildWithScripts(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # nanodg/__init__.py finds the scripts in the clone
            return
        for script in Path().glob("*.py"):
            self.copy_file(str(script), str(Path(self.build_lib, "nanodg", script.name)))
