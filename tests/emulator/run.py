"""Runs tests on the emulator: python tests/emulator/run.py [--lanes 32|64] [--build FOLDER] [pytest's arguments]

If those name no tests, it runs the ones of selection.txt.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from emulated_build import HERE, ROOT, build_emulator, emulator_environment


def selection():
    lines = (HERE / "selection.txt").read_text().splitlines()
    names = [line for line in lines if line and not line.startswith("#")]
    paths = [f"--deselect=tests/{name[1:]}" if name[0] == "-" else str(HERE.parent / name) for name in names]
    return ["-m", "not slow", "-k", "not cuda", *paths]


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--lanes", type=int, choices=(32, 64), help="of a hardware warp; the default is both in turn")
    parser.add_argument("--build", default=ROOT / "build/emulator", help="the folder for the compiled files")
    options, arguments = parser.parse_known_args()
    paths = [Path(argument.partition("::")[0]).resolve() for argument in arguments]
    if not any(path.exists() and path.is_relative_to(HERE.parent) for path in paths):
        arguments = [*selection(), *arguments]
    library = build_emulator(options.build)
    # Captured by its descriptor, a sanitizer's report would be lost with the process.
    command = [sys.executable, "-m", "pytest", "--capture=sys", *arguments]
    for lanes in [options.lanes] if options.lanes else (32, 64):
        print(f"The emulator, with {lanes} lanes", flush=True)
        if status := subprocess.run(command, env=emulator_environment(library, lanes), check=False).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
