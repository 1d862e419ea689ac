"""Builds the text model that a checkpoint's config.json describes, without its weights."""

from __future__ import annotations

import json
import re
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from ex_kernels.transformers import _compat
from ex_kernels.transformers.checkpoint.errors import CheckpointError

BUILDING = threading.Lock()  # transformers builds a model under another default dtype, which all threads share
_FLOAT_NAMES = ("float16", "bfloat16", "float32")
_NOT_THE_MODELS = re.compile(r"(quantization|compression)_config|_?(attn|experts)_implementation\w*|auto_map")


class LeftOut(nn.Module):
    """Stands in for the parts of a multimodal model that are not its text model."""

    def forward(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError("ex_kernels loaded only the text model of this checkpoint, so it takes no images or audio")

    dtype = property(forward)


def _cleaned(settings: dict[str, Any]) -> dict[str, Any]:
    """Without what describes the files or their writer's machine."""
    kept: dict[str, Any] = {}
    for key, value in settings.items():
        if key in ("dtype", "torch_dtype"):
            kept |= {key: name} if (name := str(value).removeprefix("torch.")) in _FLOAT_NAMES else {}
        elif not _NOT_THE_MODELS.fullmatch(key):
            kept[key] = _cleaned(value) if key.endswith("_config") and isinstance(value, dict) else value
    return kept


def _class_name(kind: object) -> str | None:
    if not isinstance(kind, str):
        return None
    return _compat.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(
        kind
    ) or _compat.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)


def read_config(name: str, settings: dict[str, Any], keep_wrapper: bool) -> Any:
    """`settings` is config.json. Of a multimodal model this is the text model's part, where that can stand alone.

    With `keep_wrapper`, a model that `AutoModelForCausalLM` builds whole, such as Gemma 4, stays whole.
    """
    if _class_name(kind := settings.get("model_type", "")) is None:
        needs = "a causal language model of transformers' own; a checkpoint's code is never run"
        raise CheckpointError(f"config.json of {name} has model_type = {kind!r}, but needs {needs}")
    with tempfile.TemporaryDirectory() as folder, BUILDING:
        Path(folder, "config.json").write_text(json.dumps(_cleaned(settings)))
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise CheckpointError(f"config.json of {name} has a bad setting: {error}") from error
    text = config.get_text_config()
    text.name_or_path = config.name_or_path = name
    text.dtype = config.dtype = text.dtype or config.dtype
    whole = _compat.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, "").endswith("ForConditionalGeneration")
    if text is config or _class_name(text.model_type) is None or (keep_wrapper and whole):
        return config
    text.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (text, config))
    return text


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, tensor)


def _leave_out_towers(model: PreTrainedModel) -> None:
    if hasattr(wrapper := model.base_model, "language_model"):
        for name, _ in list(wrapper.named_children()):
            if name not in ("language_model", "lm_head"):
                setattr(wrapper, name, LeftOut())


def _build(config: Any, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device("meta"):
        model = _compat.from_config(str(_class_name(config.model_type)), config, dtype)
    if config.model_type not in _compat.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        _leave_out_towers(model)
    for name, buffer in list(model.named_non_persistent_buffers()):
        put(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def empty_model(config: Any, dtype: torch.dtype) -> PreTrainedModel:
    """On the meta device, but for the buffers that no checkpoint holds, such as rotary frequencies."""
    try:
        with BUILDING:
            model = _build(config, dtype)
    except Exception as error:
        settings = config.get_text_config().to_dict().items()
        unknown = [
            f"{key} = {value!r}" for key, value in settings if isinstance(error, KeyError) and (value,) == error.args
        ]
        cause = f"{unknown[0]}, which transformers does not know" if unknown else f"settings that fail: {error!r}"
        raise CheckpointError(f"config.json of {config.name_or_path} has {cause}") from error
    tensors = model.state_dict(keep_vars=True)
    for name, kept in _compat.kept_dtypes(model, dtype, tensors).items():
        tensors[name].data = tensors[name].data.to(kept)
    return model
