"""Private names of transformers are in _compat*.py alone, and a release that lacks one is refused in a sentence."""

import ast
import importlib.util
import re
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

pytest.importorskip("transformers.models")

import transformers

from ex_kernels.transformers import _compat

HOOK = Path(_compat.__file__).parent
# Besides our own, which start with `_ex_` or are reached through `self`: torch's, a named tuple's and accelerate's.
NOT_TRANSFORMERS = {
    *dir(torch), *dir(torch.Tensor), *dir(nn.Module()), *dir(nn.modules.module), "_local_tensor", "_schema",
    "_asdict", "_fields", "_replace", "_old_forward", "_hf_hook",
}  # fmt: skip
TOP_LEVEL = set(dir(transformers))


def is_exported(name):
    return name in TOP_LEVEL and not isinstance(getattr(transformers, name), ModuleType)


def is_private(name):
    return bool(re.fullmatch(r"_(?!ex_)[a-z]\w*", name)) and name not in NOT_TRANSFORMERS


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases if alias.name.partition(".")[0] == "transformers")
            case ast.ImportFrom(module="transformers", names=aliases, level=0):
                yield from (alias.name for alias in aliases if not is_exported(alias.name))
            case ast.ImportFrom(module=str(module), level=0) if module.startswith("transformers."):
                yield module
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute(attr=name) if is_private(name):
                yield name
            case (
                ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(str(name)), *_])
                | ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(str(name)))
            ) if is_private(name):
                yield name


def test_only_compat_touches_private_names():
    files = [path for path in HOOK.rglob("*.py") if not path.name.startswith(("_compat", "_version"))]
    assert len(files) > 10
    assert [(path.name, name) for path in files for name in private_names(path.read_text())] == []


def test_the_search_finds_each_kind():
    source = """
import transformers.utils
from transformers import PreTrainedModel, masking_utils
from transformers.activations import GELUTanh
self.config._attn_implementation, getattr(model, "_tp_size"), vars(model)["_tp_plan"], model._modules, model._ex_plan
"""
    imports = {"transformers.utils", "masking_utils", "transformers.activations"}
    assert set(private_names(source)) == imports | {"_attn_implementation", "_tp_size", "_tp_plan"}


def test_a_release_that_lacks_a_name_is_refused_with_a_remedy(monkeypatch):
    monkeypatch.delattr("transformers.integrations.moe._default_apply_gate")
    spec = importlib.util.spec_from_file_location("compat_again", _compat.__file__)
    with pytest.raises(
        ImportError, match=r"cannot use transformers .*_default_apply_gate.*pip install 'transformers=="
    ):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
