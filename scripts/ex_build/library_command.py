"""Makes setuptools treat libportable.so, which is no Python module, as one more extension."""

import os
import shutil
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from . import BuildError
from .plan import Plan
from .portable import build_library

LIBRARY = "ex_kernels.libportable"


def with_library(command: type[build_ext], plan: Plan, csrc: Path) -> type[build_ext]:
    class BuildWithLibrary(command):  # type: ignore[valid-type, misc]
        def get_ext_filename(self, name: str) -> str:
            if name in (LIBRARY, LIBRARY.rpartition(".")[2]):  # setuptools asks by both
                return name.replace(".", os.sep) + ".so"
            return super().get_ext_filename(name)

        def build_extension(self, extension: Extension) -> None:
            if extension.name != LIBRARY:
                super().build_extension(extension)
                return
            try:
                built = build_library(plan.portable, csrc, Path("build"), plan.jobs)
            except BuildError as error:
                raise CompileError(str(error)) from None
            destination = Path(self.get_ext_fullpath(LIBRARY))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built, destination)

    return BuildWithLibrary
