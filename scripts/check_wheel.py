"""Usage: check_wheel.py WHEEL

Fails unless the file is fit to release: our two binaries and no other, typed, small, and needing only torch.
tests/packaging/test_binary.py checks the code inside them.
"""

import re
import sys
from collections.abc import Iterator
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

MAX_BYTES = 25_000_000
BINARIES = ["ex_kernels/_C.abi3.so", "ex_kernels/libportable.so"]


def faults(wheel: Path) -> Iterator[str]:
    if "-cp310-abi3-" not in wheel.name:
        yield "is not tagged cp310-abi3"
    if wheel.stat().st_size > MAX_BYTES:
        yield f"has {wheel.stat().st_size} bytes, but may have {MAX_BYTES}"
    with ZipFile(wheel) as archive:
        names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        metadata = message_from_bytes(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    binaries = sorted(name for name in names if re.search(r"\.so(\.|$)", name))
    if binaries != BINARIES:
        yield f"has the binaries {binaries}, but needs {BINARIES}"
    if "ex_kernels/py.typed" not in names:
        yield "lacks py.typed"
    if strays := [name for name in names if not re.match(r"ex_kernels(-[^/]+\.dist-info)?/", name)]:
        yield f"installs files outside the package: {strays}"
    required = [line for line in metadata.get_all("Requires-Dist", []) if "extra ==" not in line]
    if [re.split(r"[^\w-]", line)[0] for line in required] != ["torch"]:
        yield f"requires {required}, but may require torch alone"


def main(wheel: Path) -> str | None:
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
    return "\n".join(f"{wheel.name} {fault}" for fault in faults(wheel)) or None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
