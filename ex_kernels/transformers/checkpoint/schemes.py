"""Reads a checkpoint's `quantization_config`: which format its layers have, and what each layer's settings are."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from torch import Tensor

from ex_kernels.int4 import Int4Weight, from_awq, from_compressed_tensors, from_gptq
from ex_kernels.int4.layout import CODES_PER_WORD, RUN
from ex_kernels.transformers.checkpoint.files import CheckpointError, Files

COMPRESSED = "compressed-tensors"
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    """Those of one layer. `needs` names the tensors that its format may omit, but this layer may not."""

    bits: object
    group_size: Any
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scheme:
    """Whether a layer is packed at all is read from its tensors, since writers list skipped layers in many ways."""

    format: str  # "awq", "gptq", "gptq_v2" or COMPRESSED
    default: Settings
    rules: list[tuple[re.Pattern[str], Settings]] = field(default_factory=list)  # the first match holds

    @property
    def required(self) -> tuple[str, ...]:
        """The tensors of every packed layer, codes first and scales second."""
        return ("weight_packed", "weight_scale") if self.format == COMPRESSED else ("qweight", "scales", "qzeros")

    @property
    def optional(self) -> tuple[str, ...]:
        if self.format == COMPRESSED:
            return ("weight_zero_point", "weight_g_idx", "weight_shape")
        return () if self.format == "awq" else ("g_idx",)

    def settings(self, layer: str) -> Settings:
        return next((settings for pattern, settings in self.rules if pattern.match(layer)), self.default)

    def codes_shape(self, rows: int, depth: int) -> list[int]:
        if self.format == "awq":
            return [depth, rows // CODES_PER_WORD]
        return [rows, depth // CODES_PER_WORD] if self.format == COMPRESSED else [depth // CODES_PER_WORD, rows]

    def convert(self, parts: Mapping[str, Tensor], group_size: int) -> Int4Weight:
        codes, scales = (parts[name] for name in self.required[:2])
        if self.format == COMPRESSED:
            zeros, order = parts.get("weight_zero_point"), parts.get("weight_g_idx")
            return from_compressed_tensors(codes, scales, zeros, group_size, order)
        if self.format == "awq":
            return from_awq(codes, scales, parts["qzeros"], group_size)
        return from_gptq(codes, scales, parts["qzeros"], group_size, parts.get("g_idx"), checkpoint_format=self.format)


def _refuse(setting: str, value: object, needs: str) -> NoReturn:
    shown = repr(value)
    shown = shown if len(shown) <= 120 else shown[:120] + "..."
    raise CheckpointError(f"quantization_config has {setting} = {shown}, but needs {needs}")


def check_settings(settings: Settings, where: str = "") -> Settings:
    if settings.bits != 4:
        _refuse(f"bits{where}", settings.bits, "4")
    size = settings.group_size
    if not isinstance(size, int) or (size != -1 and (size <= 0 or size % RUN)):
        _refuse(f"group_size{where}", size, "a multiple of 32, or -1")
    return settings


def _mapping(setting: str, value: object) -> Config:
    return value if isinstance(value, Mapping) else _refuse(setting, value, "a JSON object")


def _pattern(setting: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        _refuse(setting, text, f"a regular expression ({error})")


def _one_format(config: Config, keys: tuple[str, ...], allowed: tuple[str, ...]) -> str:
    """Writers differ in which of `keys` they set. The first of `allowed` is the default."""
    named = {key: str(config[key]).lower() for key in keys if config.get(key)}
    for key, value in named.items():
        if value not in allowed:
            _refuse(key, config[key], " or ".join(map(repr, allowed)))
    if len(set(named.values())) > 1:
        _refuse(" and ".join(named), tuple(named.values()), "them to agree")
    return next(iter(named.values()), allowed[0])


def _awq_or_gptq(config: Config, method: str) -> Scheme:
    for key in ("is_marlin_format", "rotation"):
        if config.get(key):
            _refuse(key, config[key], "none")
    if method == "awq":
        _one_format(config, ("version", "checkpoint_format", "format"), ("gemm",))
    else:
        method = _one_format(config, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))

    def settings(entry: Config) -> Settings:
        # Static groups and whole rows keep their order under desc_act, and only g_idx can tell.
        needs = ("g_idx",) if entry.get("desc_act") and method != "awq" else ()
        return Settings(entry.get("bits"), entry.get("group_size"), needs)

    rules = [
        (_pattern("dynamic", text.removeprefix("+:")), settings({**config, **changes}))
        for text, changes in _mapping("dynamic", config.get("dynamic") or {}).items()
        if not text.startswith("-:") and isinstance(changes, Mapping)
    ]
    return Scheme(method, settings(config), rules)


def _group_settings(name: str, group: Config, format: object) -> Settings:
    if (format := group.get("format") or format) != "pack-quantized":
        _refuse(f"{name}.format" if group.get("format") else "format", format, "'pack-quantized'")
    for key in ("input_activations", "output_activations"):
        if group.get(key):
            _refuse(f"{name}.{key}", group[key], "none: activations stay in 16 bits")
    weights = _mapping(f"{name}.weights", group.get("weights"))
    if weights.get("type", "int") != "int":
        _refuse(f"{name}.weights.type", weights["type"], "'int'")
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if strategy not in ("group", "channel"):
        _refuse(f"{name}.weights.strategy", strategy, "'group' or 'channel'")
    settings = Settings(weights.get("num_bits"), -1 if strategy == "channel" else weights.get("group_size"))
    if not weights.get("symmetric", True):
        settings = replace(settings, needs=("weight_zero_point",))
    if weights.get("actorder") in (True, "group", "dynamic"):
        settings = replace(settings, needs=(*settings.needs, "weight_g_idx"))
    return settings


def _compressed_tensors(config: Config) -> Scheme:
    for key in ("transform_config", "moe_sparsity_config"):
        if config.get(key):
            _refuse(key, config[key], "none")
    if (sparsity := _mapping("sparsity_config", config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse("sparsity_config.format", sparsity, "'dense'")
    groups = _mapping("config_groups", config.get("config_groups") or None)
    by_name, by_pattern, by_class, everything = [], [], [], []
    for name, group in groups.items():
        settings = _group_settings(name, _mapping(name, group), config.get("format"))
        everything.append(settings)
        for target in map(str, group.get("targets") or ()):
            if target.startswith("re:"):
                by_pattern.append((_pattern(f"{name}.targets", target.removeprefix("re:")), settings))
            elif target == "Linear":
                by_class.append(settings)
            else:
                by_name.append((re.compile(re.escape(target) + "$"), settings))
    return Scheme(COMPRESSED, (by_class or everything)[0], by_name + by_pattern)


def read_scheme(files: Files) -> Scheme:
    model = files.read_json("config.json")
    if model is None:
        raise CheckpointError(f"{files.name} has no config.json")
    text = model.get("text_config") or {}
    config = model.get("quantization_config") or text.get("quantization_config") or model.get("compression_config")
    if not config and (apart := files.read_json("quantize_config.json")):  # as from early AutoGPTQ
        config = {"quant_method": "gptq"} | apart
    if not config:
        raise CheckpointError(
            f"{files.name} has no quantization_config in config.json; "
            "for a 16-bit checkpoint, call from_pretrained and then patch(model, int4=True)"
        )
    method = str(_mapping("its value", config).get("quant_method")).lower().replace("_", "-")
    if method not in ("awq", "gptq", COMPRESSED):
        _refuse("quant_method", config.get("quant_method"), f"'awq', 'gptq' or '{COMPRESSED}'")
    scheme = _compressed_tensors(config) if method == COMPRESSED else _awq_or_gptq(config, method)
    if all(settings.bits != 4 for _, settings in scheme.rules):  # else only the tensors tell whom the default serves
        check_settings(scheme.default)
    return scheme
