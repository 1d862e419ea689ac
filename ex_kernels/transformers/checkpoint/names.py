"""Between a checkpoint's keys and a model's own names, by the renamings that `from_pretrained` would apply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from ex_kernels.transformers import _compat
from ex_kernels.transformers.checkpoint.errors import CheckpointError

_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_EXPERT_KEY = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.(?:weight|bias)")
_STACKED_LAYER = re.compile(r"(\.experts\.\w+_proj)\.(?:weight|(bias))$")
_TEXT_MODEL = re.compile(r"^(?:(model\.language_model|language_model\.model)|language_model)\.")


class ExpertKeys(NamedTuple):
    """How one layer's experts are named, where each has linear layers of its own."""

    prefix: str
    projections: tuple[str, str, str]  # gate, up and down

    def of(self, projection: int, experts: int, part: str = "weight") -> list[str]:
        return [f"{self.prefix}.{expert}.{self.projections[projection]}.{part}" for expert in range(experts)]


class Names(NamedTuple):
    tensors: dict[str, str]  # the checkpoint's key for each of the model's tensors
    experts: dict[str, ExpertKeys]  # by the name of the model's module


def match_names(model: PreTrainedModel, keys: Iterable[str]) -> Names:
    renamings, converters = _compat.checkpoint_transforms(model)
    own = dict.fromkeys(model.state_dict(), True)
    is_wrapper = any("language_model." in name for name in own)

    def rename(key: str, converters: list[Any]) -> tuple[str, str | None]:
        key = key if is_wrapper else _TEXT_MODEL.sub(lambda match: "model." if match[1] else "", key)
        return _compat.rename_source_key(key, renamings, converters, model.base_model_prefix, own)

    names, prefixes = Names({}, {}), set()
    for key in keys:
        if (match := _EXPERT_KEY.fullmatch(key)) and key not in own:
            prefix, projection = match.groups()
            projections = next((trio for trio in _PROJECTIONS if projection in trio), None)
            if projections is None:
                raise CheckpointError(f"{key} names an expert's layer {projection}, but needs one of {_PROJECTIONS}")
            if prefix not in prefixes:
                prefixes.add(prefix)
                names.experts[rename(key, [])[0].rsplit(".", 3)[0]] = ExpertKeys(prefix, projections)
            continue
        stacked = key if key in own else _STACKED_LAYER.sub(lambda match: match[1] + ("_bias" if match[2] else ""), key)
        name, converter = rename(stacked, converters)
        if converter is not None and name in own and ".experts." not in name:
            needs = "which load cannot do; call from_pretrained, and then patch"
            raise CheckpointError(f"{key} must be rearranged for {type(model).__name__}, {needs}")
        if names.tensors.setdefault(name, key) != key:
            raise CheckpointError(f"{names.tensors[name]} and {key} both stand for {name}")
    return names


class PublishedNames:
    """The keys under which the model's family is published, which are those that other engines look for."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._renamings, converters = _compat.checkpoint_transforms(model)
        self._reverse = _compat.reversed_renamings(model)
        numbered = any("w1" in pattern for converter in converters for pattern in converter.source_patterns)
        self.projections = _PROJECTIONS[numbered]

    def key(self, name: str) -> str:
        key = _compat.rename_source_key(name, self._reverse, [])[0]
        return key if _compat.rename_source_key(key, self._renamings, [])[0] == name else name

    def experts(self, name: str) -> ExpertKeys:
        return ExpertKeys(self.key(f"{name}.0.layer.weight").rsplit(".", 3)[0], self.projections)
