"""Reads a built binary. With EX_KERNELS_RELEASE=1, a missing tool fails the test that it would otherwise skip."""

import os
import re
import shutil
import subprocess

import pytest

RELEASE = os.environ.get("EX_KERNELS_RELEASE") == "1"
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so")


def read_binary(binary, tool, *options):
    """The lines that a tool prints about it."""
    path = os.pathsep.join([os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"), *os.get_exec_path()])
    for needed in (tool, "nvdisasm") if "--dump-sass" in options else (tool,):
        if not shutil.which(needed, path=path):
            (pytest.fail if RELEASE else pytest.skip)(f"needs {needed}")
    command = [tool, *options, binary]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "PATH": path}) as process:
        yield from process.stdout
    assert process.returncode == 0, command


def listed(binary, pattern, tool, *options):
    return set(re.findall(pattern, "".join(read_binary(binary, tool, *options))))
