"""`save_pretrained` of a model with packed layers, in compressed-tensors' layout."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ex_kernels.quant.convert.compressed import to_compressed_tensors
from ex_kernels.transformers import _compat
from ex_kernels.transformers.cache_dtype import attention_modules, published_scales
from ex_kernels.transformers.checkpoint.files import ADDITIONS, INDEX
from ex_kernels.transformers.checkpoint.names import PublishedNames
from ex_kernels.transformers.checkpoint.schemes import ADDITIONS_KEY, ADDITIONS_VERSION, COMPRESSED
from ex_kernels.transformers.checkpoint.staging import staged
from ex_kernels.transformers.common import ModelMethod
from ex_kernels.transformers.layers.experts import PackedExperts
from ex_kernels.transformers.layers.linear import QuantizedLinear
from ex_kernels.transformers.layers.packed import PackedModule, Projection

Entries = Iterator[tuple[str, Tensor]]


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


class _Export:
    """The model's tensors under their published keys. Going through them gathers the rest of the checkpoint."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.names = model, PublishedNames(model)
        self.state = model.state_dict(keep_vars=True)  # a sharded model refuses here
        if adapted := next((name for name in self.state if ".base_layer." in name), None):
            layer = adapted.partition(".base_layer.")[0]
            raise RuntimeError(f"save_pretrained: {layer} has an adapter, which a packed checkpoint cannot hold")
        tied = model.all_tied_weights_keys.items()
        self.omitted = {target for target, source in tied if self.state.get(target, 0) is self.state.get(source, 1)}
        self.additions: dict[str, Tensor] = {}
        self.targets: dict[str, list[str]] = {}  # by the JSON of their group

    def _packed(self, projection: Projection, keys: list[str], target: str) -> Entries:
        order = None if projection.order is None else projection.order.cpu()
        format, arguments, tensors, additions = to_compressed_tensors(projection.weight.to("cpu"), order)
        self.targets.setdefault(json.dumps({"format": format, "weights": arguments}), []).append(target)
        for index, key in enumerate(keys):
            self.additions |= {key + suffix: _on_cpu(tensor[index]) for suffix, tensor in additions.items()}
            yield from ((key + suffix, tensor[index]) for suffix, tensor in tensors.items())
            if projection.bias is not None:
                yield key.removesuffix("weight") + "bias", projection.bias[index]

    def entries(self) -> Entries:
        packed = {name: module for name, module in self.model.named_modules() if isinstance(module, PackedModule)}
        for name, tensor in self.state.items():
            if name.rpartition(".")[0] not in packed and name not in self.omitted:
                yield self.names.key(name), tensor
        for name, module in attention_modules(self.model):
            if scales := published_scales(module):
                prefix = self.names.key(f"{name}.self_attn.o_proj.weight").removesuffix("o_proj.weight")
                yield from zip((f"{prefix}k_scale", f"{prefix}v_scale"), torch.tensor(scales).float(), strict=True)
        for name, module in packed.items():
            if isinstance(module, QuantizedLinear):
                key = self.names.key(f"{name}.weight")
                yield from self._packed(module.projection, [key], key.removesuffix(".weight"))
            elif isinstance(module, PackedExperts):
                keys = self.names.experts(name)
                for index, projection in enumerate(module.projections()):
                    target = rf"re:{re.escape(keys.prefix)}\.\d+\.{keys.projections[index]}$"
                    yield from self._packed(projection, keys.of(index, module.num_experts), target)

    def _plain_layers(self) -> list[str]:
        """Routers too, which other engines hold as linear layers."""
        return [
            self.names.key(name).removesuffix(".weight")
            for name, tensor in self.state.items()
            if name.endswith(".weight") and tensor.dim() == 2
            and not isinstance(self.model.get_submodule(name.removesuffix(".weight")), nn.Embedding)
        ]  # fmt: skip

    def config(self) -> Any:
        commonest = max(self.targets, key=lambda group: len(self.targets[group]))
        groups = [
            json.loads(group) | {"targets": ["Linear"] if group == commonest else targets}
            for group, targets in self.targets.items()
        ]
        formats = {group["format"] for group in groups}
        config = copy.deepcopy(self.model.config)
        config.architectures, config.dtype = [type(self.model).__name__], self.model.dtype
        if self.model.all_tied_weights_keys and not self.omitted:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        config.quantization_config = {
            "quant_method": COMPRESSED,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": self._plain_layers(),
        } | ({ADDITIONS_KEY: ADDITIONS_VERSION} if self.additions else {})
        return config


def _shards(entries: Entries, limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in entries:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[key], size = _on_cpu(tensor), size + tensor.nbytes
    yield shard


def _write_weights(folder: Path, entries: Entries, limit: int) -> None:
    contents: list[list[str]] = []
    size = 0
    for shard in _shards(entries, limit):
        save_file(shard, folder / str(len(contents)), {"format": "pt"})
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    owners: dict[str, str] = {}
    for number, keys in enumerate(contents):
        name = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / name)
        owners |= dict.fromkeys(keys, name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": owners}, indent=2))


def _shell(model: nn.Module) -> nn.Module:
    shell = copy.copy(model)
    vars(shell).pop("save_pretrained", None)
    return shell


class Saver(ModelMethod):
    """Stands in for `save_pretrained`.

    In `load(...).save_pretrained(...)` nothing holds the model during the call. A shallow copy then serves: it has
    the same modules, and makes no cycle that would keep them on the GPU after `del model`.
    """

    def __init__(self, model: nn.Module, shell: nn.Module | None = None) -> None:
        super().__init__(model)
        self._shell = _shell(model) if shell is None else shell

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, _shell(self.model))

    def __call__(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        max_shard_size: int | str = "5GB",
        **others: object,
    ) -> None:
        model: Any = self._shell if self.model is None else self.model
        if not any(isinstance(module, PackedModule) for module in model.modules()):  # a plain state unpacked them
            return type(model).save_pretrained(
                model, save_directory, is_main_process, max_shard_size=max_shard_size, **others
            )
        if given := [name for name, value in others.items() if value and name != "safe_serialization"]:
            raise TypeError(f"save_pretrained: a model with packed layers does not take {', '.join(given)}")
        limit = _compat.convert_file_size_to_int(max_shard_size)
        export = _Export(model)
        if not is_main_process:
            return
        with staged(Path(save_directory).expanduser()) as folder, torch.no_grad():
            if model.can_generate():
                model.generation_config.save_pretrained(folder)
            _write_weights(folder, export.entries(), limit)
            if export.additions:
                save_file(export.additions, folder / ADDITIONS)
            export.config().save_pretrained(folder)
