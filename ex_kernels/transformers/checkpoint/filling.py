"""Matches every tensor of an empty model to a checkpoint's, and then reads them onto their devices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ex_kernels.transformers import _compat
from ex_kernels.transformers.checkpoint.config import put
from ex_kernels.transformers.checkpoint.devices import ArgumentError, Budget, DeviceMap, Placement
from ex_kernels.transformers.checkpoint.experts import ExpertLayer
from ex_kernels.transformers.checkpoint.linears import LinearLayer, Rounding
from ex_kernels.transformers.checkpoint.names import match_names
from ex_kernels.transformers.checkpoint.offloading import Offloading
from ex_kernels.transformers.checkpoint.reader import Reader
from ex_kernels.transformers.common import logger
from ex_kernels.transformers.experts import find_experts, is_experts
from ex_kernels.transformers.layers.building import is_router, roundable_linears
from ex_kernels.transformers.layers.experts import QuantizedExperts, SplitExperts
from ex_kernels.transformers.layers.linear import QuantizedLinear
from ex_kernels.transformers.offload.budget import ExpertMemory
from ex_kernels.transformers.offload.module import HostExperts


class Filling:
    """Making one claims every tensor, and reads none. Without `pack_linears`, only experts stay packed."""

    def __init__(self, model: PreTrainedModel, reader: Reader, rounding: Rounding | None, pack_linears: bool) -> None:
        self.model, self.reader = model, reader
        names, blanks = match_names(model, reader.weights), model.state_dict()
        tied = model.all_tied_weights_keys
        partners = tied | {source: target for target, source in tied.items()}
        self.keys = {
            name: names.tensors.get(name) or names.tensors.get(partners.get(name, ""), name) for name in blanks
        }
        self.experts: dict[str, ExpertLayer] = {}
        self.linears: dict[str, LinearLayer] = {}
        dtype, rounded = model.dtype, set(roundable_linears(model)) if rounding else set()
        for name, module in model.named_modules():
            if is_experts(module):
                own = {part: self.keys[f"{name}.{part}"] for part, _ in module.named_parameters(recurse=False)}
                self.experts[name] = layer = ExpertLayer(reader, names.experts.get(name, own), module, rounding)
                self._take(name, layer.parameters)
            elif isinstance(module, nn.Linear) and (name in rounded or (pack_linears and self._stays_packed(name))):
                own = self._take(name, module.state_dict())
                self.linears[name] = LinearLayer(reader, own, module, dtype, rounding)
        if rounding:
            self._check_rounding()
        for name, key in self.keys.items():
            reader.claim(key, blanks[name])
        whole = [layer.prefix for layer in self.experts.values() if not layer.is_stacked]
        reader.check_leftovers(whole, _compat.ignored_checkpoint_keys(model))
        plain = [name for name, layer in self.experts.items() if not layer.is_packed]
        if plain and reader.scheme is not None and rounding is None:
            logger.warning("ex_kernels keeps %s in 16 bits, as the checkpoint does.", ", ".join(plain))

    def _check_rounding(self) -> None:
        if others := [name for name, _ in find_experts(self.model) if name not in self.experts]:
            raise ArgumentError(f"cannot quantise {others[0]}, because it does not use transformers' ExpertsInterface")
        if not self.experts and not self.linears:
            raise ArgumentError(f"quantize is given, but a {type(self.model).__name__} has no layer to quantise")

    def _take(self, module: str, parts: Any) -> dict[str, str]:
        return {part: self.keys.pop(f"{module}.{part}") for part in parts}

    def _stays_packed(self, name: str) -> bool:
        if not self.reader.is_packed(self.keys[f"{name}.weight"]) or is_router(self.model, name):
            return False
        if (kind := type(self.model.get_submodule(name))) is not nn.Linear:
            logger.warning("ex_kernels unpacks %s, because a %s has code of its own.", name, kind.__name__)
        return kind is nn.Linear

    def _untie_packed(self) -> None:
        tied, packed = self.model.all_tied_weights_keys, {f"{name}.weight" for name in self.linears}
        for target in [target for target, source in tied.items() if {target, source} & packed]:
            del tied[target]
            self.model.config.tie_word_embeddings = self.model.config.get_text_config().tie_word_embeddings = False

    def fill(
        self, device_map: DeviceMap, max_memory: Budget, description: str, expert_memory: ExpertMemory | None = None
    ) -> Placement:
        model, layers = self.model, self.experts | self.linears
        self._untie_packed()
        for name, layer in layers.items():
            model.set_submodule(name, layer.placeholder())
        offloading = None
        if expert_memory is not None and any(find_experts(model)):
            offloading = Offloading(model, self.experts, expert_memory, device_map, max_memory)
        placement = offloading.placement if offloading else Placement(model, device_map, max_memory)
        blanks = model.state_dict(keep_vars=True)
        sizes = {name: blanks[name].nbytes for name in self.keys}
        sizes |= {name: sum(t.nbytes for t in model.get_submodule(name).state_dict().values()) for name in layers}
        loaded: dict[tuple[str, torch.device], Tensor] = {}  # tied weights share one
        with _compat.tqdm(total=sum(sizes.values()), desc=description, unit="B", unit_scale=True) as progress:
            for name, size in sizes.items():
                device = placement.device_of(name)
                if offloading and offloading.takes(name):
                    offloading.load(name)
                elif name in layers:
                    model.set_submodule(name, layers[name].load(device))
                else:
                    if (place := (self.keys[name], device)) not in loaded:
                        tensor = self.reader.read(self.keys[name], blanks[name].dtype, device)
                        loaded[place] = (
                            nn.Parameter(tensor, False) if isinstance(blanks[name], nn.Parameter) else tensor
                        )
                    put(model, name, loaded[place])
                progress.update(size)
        for name, buffer in list(model.named_non_persistent_buffers()):
            put(model, name, buffer.to(placement.device_of(name, model.device)))
        _note_slow_layers(model)
        return placement


def _note_slow_layers(model: nn.Module) -> None:
    modules = [(name, m.layer.module if isinstance(m, HostExperts) else m) for name, m in model.named_modules()]
    gathering = [
        name for name, module in modules
        if (isinstance(module, QuantizedLinear) and module.order is not None)
        or (isinstance(module, QuantizedExperts) and module.w13_order is not None)
    ]  # fmt: skip
    split = [name for name, module in modules if isinstance(module, SplitExperts)]
    for names, cause in (
        (gathering, "the checkpoint is in act-order, so their inputs are gathered on each call"),
        (split, "their gate and up differ in act-order or in format, so they run step by step"),
    ):
        if names:
            logger.warning("ex_kernels runs %d layers slower, such as %s, because %s.", len(names), names[0], cause)
