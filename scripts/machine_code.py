"""Reads the GPU kernels of a built module or object file. Needs cuobjdump, nvdisasm and c++filt, and no GPU."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

TOOLS = "cuobjdump, nvdisasm and c++filt on PATH"


@dataclass(frozen=True)
class Kernel:
    target: str  # "sm_75"
    name: str
    resources: str  # registers, stack, static shared memory and constants, as cuobjdump lists them
    listing: str

    @property
    def registers(self) -> int:
        return int(self.resources.split()[0].removeprefix("REG:"))

    @property
    def encoding(self) -> str:
        """Every instruction's bits, scheduling included. They hold no name."""
        return "".join(re.findall(r"/\* 0x([0-9a-f]{16}) \*/", self.listing))


def read_kernels(binary: Path, target: str | None = None) -> list[Kernel]:
    command = ["cuobjdump", "--dump-resource-usage", "--dump-sass", *(["-arch", target] if target else []), str(binary)]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = []
    for image in re.split(r"^Fatbin elf code:", text, flags=re.M)[1:]:
        head, *functions = image.partition("Fatbin ptx code:")[0].split("Function : ")
        resources = dict(re.findall(r"Function (\S+):\s+(REG:.*)", head))
        for function in functions:
            symbol, _, listing = function.partition("\n")
            found.append((re.findall(r"arch = (\w+)", head)[0], symbol, resources[symbol], listing))
    symbols = "\n".join(symbol for _, symbol, _, _ in found)
    names = subprocess.run(["c++filt", "--no-params"], input=symbols, stdout=subprocess.PIPE, text=True, check=True)
    short = re.sub(r"ex::(attention::)?|\(anonymous namespace\)::", "", names.stdout).splitlines()
    return [Kernel(code, name, *rest) for (code, _, *rest), name in zip(found, short, strict=True)]
