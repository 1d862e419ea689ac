"""Reads a checkpoint's `quantization_config`.

A weight's format, width and groups are read from its own tensors. The settings give only what tensors cannot tell,
and refuse an unsupported kind before its weights are fetched.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from ex_kernels.quant.layout import K_MULTIPLE
from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.files import Files

COMPRESSED = "compressed-tensors"
ADDITIONS_KEY, ADDITIONS_VERSION = "ex_kernels_additions", 1
Config = Mapping[str, Any]
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
_MODELOPT_ALGORITHMS = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mixed_precision")
_AUTO_ROUND_ZEROS_LESS_ONE = {
    "auto_round:auto_gptq": True, "auto_gptq": True, "auto_round": False, "auto_round:gptqmodel": False,
    "auto_round:auto_awq": False, "auto_awq": False, "auto_round:llm_compressor": False,
}  # fmt: skip


class Settings(NamedTuple):
    """What the configuration says of a layer. `needs` names the tensors that its layout may omit, but it may not."""

    bits: int | None = None
    group_size: int | None = None  # -1 means whole rows
    block_rows: int | None = None
    symmetric: bool | None = None
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scheme:
    """Whether a layer is packed at all is read from its tensors, since writers list skipped layers in many ways."""

    method: str
    defaults: tuple[Settings, ...] = (Settings(),)
    by_name: dict[str, Settings] = field(default_factory=dict)
    by_pattern: list[tuple[re.Pattern[str], Settings]] = field(default_factory=list)  # the first match holds
    zeros_less_one: bool = True  # in GPTQ's tensors
    has_additions: bool = False

    def settings(self, layer: str) -> tuple[Settings, ...]:
        """Those that may hold for the layer. Several do where they target classes: its tensors then choose."""
        found = self.by_name.get(layer) or next((s for pattern, s in self.by_pattern if pattern.match(layer)), None)
        return self.defaults if found is None else (found,)


def _refuse(setting: str, value: object, needs: str) -> NoReturn:
    shown = repr(value)
    shown = shown if len(shown) <= 120 else shown[:120] + "..."
    raise CheckpointError(f"quantization_config has {setting} = {shown}, but needs {needs}")


def check_settings(settings: Settings, where: str = "") -> None:
    if settings.bits not in (None, 4, 8):
        _refuse(f"bits{where}", settings.bits, "4 or 8")
    if (size := settings.group_size) not in (None, -1) and (size <= 0 or size % K_MULTIPLE):
        _refuse(f"group_size{where}", size, "a multiple of 32, or -1")


def _mapping(setting: str, value: object) -> Config:
    return value if isinstance(value, Mapping) else _refuse(setting, value, "a JSON object")


def _typed(config: Config, key: str, kind: type, where: str = "") -> Any:
    value = config.get(key)
    needs = {int: "an integer", bool: "true or false", list: "a list"}[kind]
    return value if value is None or type(value) is kind else _refuse(where + key, value, needs)


def _pattern(setting: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        _refuse(setting, text, f"a regular expression ({error})")


def _one_of(config: Config, keys: tuple[str, ...], allowed: tuple[str, ...], where: str = "") -> str:
    """Writers differ in which of `keys` they set. The first of `allowed` is the default."""
    named = {key: str(config[key]).lower() for key in keys if config.get(key)}
    for key, value in named.items():
        if value not in allowed:
            _refuse(where + key, config[key], " or ".join(map(repr, allowed)))
    if len(set(named.values())) > 1:
        _refuse(" and ".join(named), tuple(named.values()), "them to agree")
    return next(iter(named.values()), allowed[0])


def _refuse_any(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            _refuse(key, config[key], "none")


def _block(config: Config, key: str, where: str = "") -> tuple[int | None, int | None]:
    block = _typed(config, key, list, where)
    if block and (len(block) != 2 or not all(type(size) is int and size > 0 for size in block)):
        _refuse(where + key, block, "two positive integers")
    return block or (None, None)


def _integer_settings(entry: Config) -> Settings:
    # Static groups and whole rows keep their order under desc_act, and only g_idx can tell.
    needs = ("group_index",) if entry.get("desc_act") else ()
    bits, size = _typed(entry, "bits", int), _typed(entry, "group_size", int)
    return Settings(bits, size, symmetric=_typed(entry, "sym", bool), needs=needs)


def _checked(scheme: Scheme) -> Scheme:
    if not scheme.by_name and not scheme.by_pattern:  # else only the tensors tell whom the default serves
        check_settings(scheme.defaults[0])
    return scheme


def _gptq(config: Config, method: str = "gptq") -> Scheme:
    _refuse_any(config, "is_marlin_format", "rotation")
    less_one = method == "awq" or _one_of(config, ("checkpoint_format", "format"), ("gptq", "gptq_v2")) == "gptq"
    rules = [
        (_pattern("dynamic", text.removeprefix("+:")), _integer_settings({**config, **changes}))
        for text, changes in _mapping("dynamic", config.get("dynamic") or {}).items()
        if not text.startswith("-:") and isinstance(changes, Mapping)
    ]
    return _checked(Scheme(method, (_integer_settings(config),), {}, rules, less_one))


def _awq(config: Config) -> Scheme:
    _one_of(config, ("version", "checkpoint_format", "format"), ("gemm",))
    return _gptq({**config, "desc_act": False}, "awq")


def _auto_round(config: Config) -> Scheme:
    _refuse_any(config, "rotation_config", "hadamard_config")
    key = "packing_format" if config.get("packing_format") or config.get("backend") in (None, "auto") else "backend"
    packing = _one_of(config, (key,), tuple(_AUTO_ROUND_ZEROS_LESS_ONE))
    if packing.endswith("llm_compressor"):  # its float formats, which the tensors describe
        return Scheme("auto-round")

    def settings(entry: Config) -> Settings:  # its own kernels read the zero points whatever `sym` says
        return _integer_settings({**entry, "sym": False if entry.get("sym") is False else None})

    by_name, by_pattern = {}, []
    for name, changes in _mapping("extra_config", config.get("extra_config") or {}).items():
        by_name[name] = settings({**config, **_mapping(f"extra_config.{name}", changes)})
        if not re.fullmatch(r"[\w.]+", name):
            by_pattern.append((_pattern("extra_config", f".*(?:{name})"), by_name[name]))
    method = "awq" if packing.endswith("awq") else "auto-round"
    return _checked(Scheme(method, (settings(config),), by_name, by_pattern, _AUTO_ROUND_ZEROS_LESS_ONE[packing]))


def _group_settings(name: str, weights: Config) -> Settings:
    where = f"{name}.weights."
    is_integer = _one_of(weights, ("type",), ("int", "float"), where) == "int"
    strategies = ("group", "channel", "tensor") + (() if is_integer else ("block", "tensor_group"))
    strategy = _one_of(weights, ("strategy",), strategies, where)
    block_rows, block_columns = _block(weights, "block_structure", where)
    size = -1 if strategy == "channel" else block_columns or _typed(weights, "group_size", int, where)
    needs = ("zeros",) if is_integer and not weights.get("symmetric", True) else ()
    reordered = ("group_index",) if weights.get("actorder") in (True, "group", "dynamic") else ()
    settings = Settings(_typed(weights, "num_bits", int, where), size, block_rows, needs=needs + reordered)
    if not is_integer and settings.bits == 4:
        return Settings()
    check_settings(settings)
    return settings


def _compressed_tensors(config: Config) -> Scheme:
    _refuse_any(config, "transform_config", "moe_sparsity_config")
    _one_of(
        _mapping("sparsity_config", config.get("sparsity_config") or {}), ("format",), ("dense",), "sparsity_config."
    )
    if (version := config.get(ADDITIONS_KEY)) not in (None, ADDITIONS_VERSION):
        _refuse(ADDITIONS_KEY, version, f"{ADDITIONS_VERSION}; a later version needs a later ex_kernels")
    by_name, by_pattern, by_class, everything = {}, [], [], []
    for name, group in _mapping("config_groups", config.get("config_groups") or None).items():
        if _mapping(name, group).get("weights") is None:  # it quantises activations alone
            continue
        owner, where = (group, f"{name}.") if group.get("format") else (config, "")
        _one_of(owner, ("format",), _COMPRESSED_FORMATS, where)
        everything.append(settings := _group_settings(name, _mapping(f"{name}.weights", group["weights"])))
        for target in map(str, _typed(group, "targets", list, f"{name}.") or ()):
            if target.startswith("re:"):
                by_pattern.append((_pattern(f"{name}.targets", target.removeprefix("re:")), settings))
            elif target.isidentifier() and target[0].isupper():
                by_class.append(settings)
            else:
                by_name[target] = settings
    defaults = tuple(by_class or everything or [Settings()])
    return Scheme(COMPRESSED, defaults, by_name, by_pattern, has_additions=version is not None)


def _fp8(config: Config) -> Scheme:
    _one_of(config, ("fmt",), ("e4m3",))
    rows, columns = _block(config, "weight_block_size")
    return _checked(Scheme("fp8", (Settings(None, columns, rows),)))


def _modelopt(config: Config) -> Scheme:
    _one_of(_mapping("quantization", config.get("quantization") or config), ("quant_algo",), _MODELOPT_ALGORITHMS)
    return Scheme("modelopt")


_METHODS = {
    "awq": _awq, "gptq": _gptq, "auto-round": _auto_round, COMPRESSED: _compressed_tensors, "fp8": _fp8,
    "modelopt": _modelopt, "mxfp4": lambda _: Scheme("mxfp4"),
}  # fmt: skip
_OTHER_NAMES = {"intel/auto-round": "auto-round", "modelopt-fp4": "modelopt", "fbgemm-fp8": "fp8"}


def read_scheme(files: Files, model: Config) -> Scheme | None:
    """None for a checkpoint that is not quantised. `model` is config.json."""
    text = model["text_config"] if isinstance(model.get("text_config"), Mapping) else {}
    config = model.get("quantization_config") or text.get("quantization_config") or model.get("compression_config")
    if not config and (apart := files.read_json("quantize_config.json")):  # as from early AutoGPTQ
        config = {"quant_method": "gptq"} | apart
    if not config and (apart := files.read_json("hf_quant_config.json")):
        config = {"quant_method": "modelopt"} | apart
    if not config:
        return None
    named = _mapping("its value", config).get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    method = str(named).lower().replace("_", "-")
    if (method := _OTHER_NAMES.get(method, method)) not in _METHODS:
        _refuse("quant_method", named, f"one of {', '.join(_METHODS)}")
    return _METHODS[method](config)
