"""Keeps transformers from losing a model's packed layers, or an adapter's part for them, in silence."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from ex_kernels.transformers.checkpoint.saving import Saver
from ex_kernels.transformers.common import ModelMethod
from ex_kernels.transformers.layers.packed import PackedModule


def refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError("save_pretrained: this model was pickled by ex_kernels 0.1; call patch(model), and then save it")


def _adapter_refusal(unused_keys: Iterable[str]) -> RuntimeError | None:
    """peft finds an experts module's weights among its parameters, so it passes over packed ones without a word."""
    key = min((key for key in unused_keys if ".experts." in f".{key}" and "lora_" in key), default=None)
    if key is None:
        return None
    return RuntimeError(
        f"the adapter's {key} cannot be applied, because the experts are packed; merge the adapter into the 16-bit "
        "model, and then quantise that"
    )


def _check_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Runs before any tensor is copied, so no part of a refused adapter takes effect."""
    own = {name for name, _ in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False)}
    if refusal := _adapter_refusal(key for key in state.keys() - own if key.startswith(prefix)):
        raise refusal


class _AdapterLoader(ModelMethod):
    """Stands in for `load_adapter`, which does not go through `load_state_dict`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        before = set(getattr(model, "peft_config", ()))
        outcome = type(model).load_adapter(model, *args, **kwargs)
        if refusal := _adapter_refusal(outcome.unexpected_keys):
            model.delete_adapter(list(set(model.peft_config) - before))
            raise refusal
        return outcome


def guard_owners(model: nn.Module, name: str) -> None:
    """Guards each transformers model around the module called `name`."""
    while name:
        name = name.rpartition(".")[0]
        owner = model.get_submodule(name)
        if isinstance(owner, PreTrainedModel) and not isinstance(owner.load_adapter, _AdapterLoader):
            owner.register_load_state_dict_pre_hook(_check_state)
            vars(owner).update(save_pretrained=Saver(owner), load_adapter=_AdapterLoader(owner))


def guard(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            guard_owners(model, name)
