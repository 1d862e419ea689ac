"""Print each matrix kernel's registers, and what its busiest straight run of machine code holds. Needs no GPU."""

import argparse
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from machine_code import TOOLS, read_kernels

INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/ +(?:@!?\w+ +)?([\w.]+)")
ENDS_OF_RUNS = ("BRA", "BAR", "EXIT")


def straight_runs(code: str) -> Iterator[Counter[str]]:
    run: Counter[str] = Counter()
    for name in INSTRUCTION.findall(code):
        # Volta shows one mma.m8n8k4 as four steps.
        run["later step" if re.search(r"STEP[123]", name) else name.partition(".")[0]] += 1
        if name.startswith(ENDS_OF_RUNS):
            yield run
            run = Counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="ex_kernels/_C.abi3.so, or an object file")
    parser.add_argument("target", help="such as sm_75")
    options = parser.parse_args()
    try:
        kernels = read_kernels(options.binary, options.target)
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(f"needs {TOOLS}, and a built binary: {error}")
    print("registers  matrix  shared loads  kernel")
    for kernel in kernels:
        runs = straight_runs(kernel.listing)
        matrix, loads = max((run["HMMA"] + run["HGMMA"], run["LDS"] + run["LDSM"]) for run in runs)
        if matrix:
            print(f"{kernel.registers:>9}  {matrix:6}  {loads:12}  {kernel.name}")


if __name__ == "__main__":
    main()
