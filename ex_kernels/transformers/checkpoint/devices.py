"""Where a model's modules go, and the dtype that those devices can run."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from ex_kernels._checks import FLOATS, dtype_name
from ex_kernels._extension import device_tier
from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import logger

Device = torch.device | str | int
DeviceMap = Device | Mapping[str, Device] | None
Budget = Mapping[int | str, int | str] | None
_PLANS = ("auto", "balanced", "balanced_low_0", "sequential")


class ArgumentError(ValueError):
    """The caller puts its own name before the text."""


def _accelerate() -> Any:
    """Imported late, because a model on one device does not need it."""
    try:
        return importlib.import_module("accelerate")
    except ImportError as error:
        raise ImportError("this device_map needs accelerate; pip install accelerate") from error


def _as_device(value: Device) -> torch.device:
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        needs = f"the CPU, a CUDA GPU, a dict of those by module, or one of {', '.join(_PLANS)}"
        raise ArgumentError(f"device_map has {value!r}, but needs {needs}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(f"device_map has {value!r}, but the count of GPUs here is {count}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _given(device_map: DeviceMap) -> dict[str, torch.device]:
    if isinstance(device_map, Mapping):
        return {name: _as_device(device) for name, device in device_map.items()}
    return {"": _as_device("cpu" if device_map is None else device_map)}


def planned_gpus(device_map: DeviceMap, max_memory: Budget) -> list[torch.device]:
    """Those that a plan may use. Other device maps have none."""
    gpus = range(torch.cuda.device_count()) if max_memory is None else max_memory
    return [_as_device(index) for index in gpus if isinstance(index, int)] if device_map in _PLANS else []


def choose_dtype(asked: object, configured: object, device_map: DeviceMap, max_memory: Budget) -> torch.dtype:
    """Packed layers have no other code to fall back on, so every device must take the dtype."""
    devices = planned_gpus(device_map, max_memory) if device_map in _PLANS else _given(device_map).values()
    automatic = asked in (None, "auto")
    dtype = configured if automatic else getattr(torch, asked, asked) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        if automatic:
            return torch.float16
        raise ArgumentError(f"dtype has value {asked!r}, but needs float16, bfloat16 or float32")
    unable = next((device for device in devices if not device_tier(device).multiplies(dtype)), None)
    if unable is not None and not automatic:
        raise ArgumentError(f"the kernels for {unable} do not take {dtype_name(dtype)}; use torch.float16")
    return dtype if unable is None else torch.float16


def infer_device_map(model: PreTrainedModel, plan: str, max_memory: Budget) -> dict[str, Any]:
    accelerate, budget = _accelerate(), None if max_memory is None else dict(max_memory)
    options = {"no_split_module_classes": _compat.unsplittable_classes(model)}
    if plan != "sequential":
        budget = accelerate.utils.get_balanced_memory(model, budget, low_zero=plan == "balanced_low_0", **options)
    # Our buffers never visit another device, so accelerate need not warn that they would not fit there.
    found = accelerate.infer_auto_device_map(model, budget, offload_buffers=True, **options)
    if "disk" in found.values():
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        raise ArgumentError(f"the model's {size / 2**30:.3g} GiB do not fit in the memory of the devices")
    if "cpu" in found.values() and torch.cuda.is_available():
        first = next(name for name, device in found.items() if device == "cpu") or "the model"
        logger.warning("ex_kernels found no room on a GPU for %s, so it runs on the CPU, which is slow.", first)
    return found


class Placement:
    """The device of each module of a model that is still on the meta device."""

    def __init__(self, model: PreTrainedModel, device_map: DeviceMap, max_memory: Budget) -> None:
        planned = isinstance(device_map, str) and device_map in _PLANS
        self.devices = _given(infer_device_map(model, str(device_map), max_memory) if planned else device_map)
        if self.is_spread:
            _accelerate()  # fails now, and not after the weights have been read
        tensors = model.state_dict()
        known = {*tensors, *(name for name, _ in model.named_modules())}
        if strange := [name for name in self.devices if name not in known]:
            raise ArgumentError(f"device_map names {strange[0]!r}, which is not a module of the model")
        for name in tensors:
            self.device_of(name)

    @property
    def is_spread(self) -> bool:
        return len(set(self.devices.values())) > 1

    def device_of(self, name: str, default: torch.device | None = None) -> torch.device:
        owner = name
        while owner and owner not in self.devices:
            owner = owner.rpartition(".")[0]
        if (device := self.devices.get(owner, default)) is None:
            raise ArgumentError(f"device_map gives no device for {name}")
        return device

    def _disjoint(self, model: PreTrainedModel, name: str = "") -> dict[str, torch.device]:
        """No entry lies within another: accelerate would first move all of the outer one to its device."""
        prefix = f"{name}." if name else ""
        if not any(other != name and other.startswith(prefix) for other in self.devices):
            return {name: self.device_of(name, model.device)}
        module = model.get_submodule(name)
        parts = [
            *module.named_children(),
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]
        return {key: device for part, _ in parts for key, device in self._disjoint(model, prefix + part).items()}

    def dispatch(self, model: PreTrainedModel) -> None:
        """Have each module's inputs moved to its device."""
        if not self.is_spread:
            return
        # accelerate takes the string "cpu" as a place to offload to, and a torch.device as a place to run on.
        devices, skipped = self._disjoint(model), _compat.unmoved_arguments(model)
        _accelerate().dispatch_model(model, devices, main_device=model.device, skip_keys=skipped)
        vars(model)["hf_device_map"] = {
            name: device.index if device.type == "cuda" else "cpu" for name, device in devices.items()
        }
