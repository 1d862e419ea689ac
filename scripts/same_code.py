"""Say, kernel by kernel and whatever their names, whether two builds have the same machine code. Needs no GPU.

Exits with 1 if they differ. It says nothing of the host code that launches the kernels.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from machine_code import TOOLS, Kernel, read_kernels


def compare(before: list[Kernel], after: list[Kernel]) -> Iterator[tuple[str, Kernel]]:
    """Each kernel with its verdict: same, changed, new or gone. Only a kernel without a match is known by its name."""
    unmatched = defaultdict(list)
    for kernel in before:
        unmatched[kernel.target, kernel.resources, kernel.encoding].append(kernel)
    different = []
    for kernel in after:
        if twins := unmatched[kernel.target, kernel.resources, kernel.encoding]:
            twins.remove(next((twin for twin in twins if twin.name == kernel.name), twins[0]))
            yield "same", kernel
        else:
            different.append(kernel)
    gone = {(kernel.target, kernel.name): kernel for twins in unmatched.values() for kernel in twins}
    for kernel in different:
        yield "changed" if gone.pop((kernel.target, kernel.name), None) else "new", kernel
    for kernel in gone.values():
        yield "gone", kernel


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="a copy of ex_kernels/_C.abi3.so, or an object file")
    parser.add_argument("after", type=Path)
    parser.add_argument("--target", help="only this one, such as sm_75")
    parser.add_argument("--all", action="store_true", help="list the kernels that are the same, too")
    options = parser.parse_args()
    try:
        builds = [read_kernels(binary, options.target) for binary in (options.before, options.after)]
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(f"needs {TOOLS}, and two built binaries: {error}")
    if not all(builds):
        parser.error(f"{options.after if builds[0] else options.before} has no kernel to compare")
    verdicts = sorted((kernel.target, verdict, kernel.name) for verdict, kernel in compare(*builds))
    for target, verdict, name in verdicts:
        if options.all or verdict != "same":
            print(f"{target:7} {verdict:8} {name}")
    same = sum(verdict == "same" for _, verdict, _ in verdicts)
    print(f"{same} of {len(verdicts)} kernels have the same machine code")
    return same < len(verdicts)


if __name__ == "__main__":
    sys.exit(main())
