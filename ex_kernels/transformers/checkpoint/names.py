"""Matches a checkpoint's keys to a model's own names, by the renamings that `from_pretrained` would apply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from transformers import PreTrainedModel

from ex_kernels.transformers._compat import (
    WeightConverter,
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
)
from ex_kernels.transformers.checkpoint.files import CheckpointError

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_EXPERT_KEY = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")


class ExpertKeys(NamedTuple):
    """How one layer's experts are named, where each has linear layers of its own."""

    prefix: str
    projections: tuple[str, str, str]  # gate, up and down

    def of(self, expert: int, part: str = "weight") -> list[str]:
        return [f"{self.prefix}.{expert}.{projection}.{part}" for projection in self.projections]


class Names(NamedTuple):
    tensors: dict[str, str]  # the checkpoint's key for each of the model's tensors
    experts: dict[str, ExpertKeys]  # by the name of the model's module


def match_names(model: PreTrainedModel, keys: Iterable[str]) -> Names:
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    names, prefixes = Names({}, {}), set()
    for key in keys:
        if match := _EXPERT_KEY.fullmatch(key):
            prefix, projection = match.groups()
            projections = next((trio for trio in _PROJECTIONS if projection in trio), None)
            if projections is None:
                raise CheckpointError(f"{key} names an expert's layer {projection}, but needs one of {_PROJECTIONS}")
            if prefix not in prefixes:
                prefixes.add(prefix)
                module = rename_source_key(key, renamings, [])[0].rsplit(".", 3)[0]
                names.experts[module] = ExpertKeys(prefix, projections)
            continue
        name, converter = rename_source_key(key, renamings, converters)
        if converter is not None and ".experts." not in key:
            raise CheckpointError(f"{key} must be rearranged for {type(model).__name__}, which load_int4 cannot do")
        if converter is None and names.tensors.setdefault(name, key) != key:
            raise CheckpointError(f"{names.tensors[name]} and {key} both stand for {name}")
    return names
