"""The rows of the tables in tests/cases."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import ex_kernels
from support.inputs import FLOATS, Maker, matrix_dtypes


@dataclass(frozen=True)
class Case:
    """A small valid call of an op.

    `arguments(make, size)` gives the arguments by the schema's names, in any order. `size` is the number of tokens,
    rows or sequences, and may be 0. Other seeds of `make` must give other values, but the same shapes and scalars.
    """

    op: str  # "hgemm", or with its overload, "topk_softmax.out"
    arguments: Callable
    variant: str = ""  # tells two cases of one op apart
    size: int = 13
    matrix: bool = False  # takes only the tier's matrix dtypes
    rounds_state: bool = False  # its float32 results pass through float16 or bfloat16 in the kernels

    def __str__(self):
        return f"{self.op}-{self.variant}" if self.variant else self.op

    @property
    def name(self):
        return self.op.partition(".")[0]

    @property
    def overload(self):
        return getattr(getattr(torch.ops.ex, self.name), self.op.partition(".")[2] or "default")

    @property
    def function(self):
        """The documented Python function."""
        return getattr(ex_kernels, self.name)

    @property
    def written(self):
        return [a.name for a in self.overload._schema.arguments if a.alias_info is not None and a.alias_info.is_write]

    def dtypes(self, device):
        return matrix_dtypes(device) if self.matrix else FLOATS

    def seeded(self, device, seed=0, size=None):
        """Arguments in float16."""
        return self.build(Maker(device, seed=seed), size)

    def build(self, make, size=None):
        return self.arguments(make, self.size if size is None else size)

    def results(self, returned, arguments):
        """All that a call gave: what it returned, then what it wrote."""
        returned = [] if returned is None else [returned] if isinstance(returned, torch.Tensor) else list(returned)
        return returned + [arguments[name] for name in self.written if arguments.get(name) is not None]

    def across_tiers(self, results):
        """The results in the precision to which two tiers agree."""
        return [result.to(results[0].dtype) for result in results] if self.rounds_state else results

    def run(self, arguments):
        return self.results(self.overload(**arguments), arguments)


@dataclass(frozen=True)
class BadCall:
    """A case that `change` spoils, and the whole message after "OP: ".

    `change` maps an argument's name to its new value, or to a function of its valid value. Inputs are float16.
    """

    case: Case
    change: dict
    message: str
    bad_value: bool = False  # the fault lies in a tensor's values, so it raises only where values are checked

    def __str__(self):
        return f"{self.case}-{'-'.join(self.change)}"

    def build(self, make):
        arguments = self.case.build(make)
        return arguments | {
            name: new(arguments.get(name)) if callable(new) else new for name, new in self.change.items()
        }


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def map_tensors(function, arguments):
    return arguments | {name: function(tensor) for name, tensor in tensors_of(arguments).items()}
