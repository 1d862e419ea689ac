"""Runs tests on the emulator: python tests/emulator/run.py [--lanes 32|64] [--build FOLDER] [pytest's arguments]

Without arguments for pytest, it runs those of selection.txt.
"""

import argparse
import subprocess
import sys

from emulated_build import HERE, ROOT, build_emulator, emulator_environment


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--lanes", type=int, choices=(32, 64), help="of a hardware warp; the default is both in turn")
    parser.add_argument("--build", default=ROOT / "build/emulator", help="the folder for the compiled files")
    options, tests = parser.parse_known_args()
    library = build_emulator(options.build)
    # Captured by its descriptor, a sanitizer's report would be lost with the process.
    command = [sys.executable, "-m", "pytest", "--capture=sys", *(tests or [f"@{HERE / 'selection.txt'}"])]
    for lanes in [options.lanes] if options.lanes else (32, 64):
        print(f"The emulator, with {lanes} lanes", flush=True)
        if status := subprocess.run(command, env=emulator_environment(library, lanes), check=False).returncode:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
