"""The files of a checkpoint, in a folder or on the Hub: its JSON, and its safetensors shards."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ex_kernels.transformers.checkpoint.errors import CheckpointError
from ex_kernels.transformers.checkpoint.tensors import Tensors

INDEX = "model.safetensors.index.json"
ADDITIONS = "additions.ex_kernels"  # a safetensors file, named so that other engines pass over it
SCHEME_FILES = ("quantize_config.json", "hf_quant_config.json")
_SETTINGS = ["config.json", "generation_config.json", *SCHEME_FILES, INDEX]


class Files:
    """Only the settings are downloaded at first, so that an unsupported checkpoint is refused before its weights."""

    def __init__(self, name: str | os.PathLike[str], **hub_options: Any) -> None:
        self.name, self.folder = os.fspath(name), Path(name).expanduser()
        self._hub_options = None if self.folder.is_dir() else hub_options
        if self._hub_options is None:
            return
        if self.folder.exists():
            raise CheckpointError(f"{self.name} is a file, but needs to be the checkpoint's folder")
        try:
            validate_repo_id(name if isinstance(name, str) else "")
        except HFValidationError:
            raise CheckpointError(f"{self.name} is neither a folder nor the name of a model on the Hub") from None
        self._download(_SETTINGS)
        self._hub_options["revision"] = self.folder.name  # the commit, so that the weights go with these settings

    def _download(self, patterns: list[str]) -> None:
        if self._hub_options is None:
            return
        try:
            self.folder = Path(snapshot_download(self.name, allow_patterns=patterns, **self._hub_options))
        except OSError as error:
            raise CheckpointError(f"{self.name} is not a folder, and the Hub did not give it: {error}") from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        path = self.folder / name
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path} is truncated or is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} holds a {type(content).__name__}, but needs a JSON object")
        return content

    def open_tensors(self, stack: ExitStack, with_additions: bool = False) -> Tensors:
        """The shards stay open until `stack` closes."""
        additions = self._fetch([ADDITIONS], "config.json") if with_additions else []
        index = self.read_json(INDEX)
        if index is None:
            self._download(["model.safetensors"])
            if not (self.folder / "model.safetensors").is_file():  # else the others are copies for other engines
                self._download(["*.safetensors"])
            return Tensors([self._only_file(), *additions], {}, stack)
        owners = index.get("weight_map")
        if not isinstance(owners, dict) or not all(isinstance(shard, str) for shard in owners.values()):
            raise CheckpointError(f"{self.folder / INDEX} needs a weight_map, from each tensor to its file")
        return Tensors(self._fetch(sorted(set(owners.values())), INDEX) + additions, owners, stack)

    def _fetch(self, names: list[str], listed_in: str) -> list[Path]:
        self._download(names)
        for name in names:
            if not (self.folder / name).is_file():
                raise CheckpointError(f"{self.folder / name} is missing, though {listed_in} lists it")
        return [self.folder / name for name in names]

    def _only_file(self) -> Path:
        names = sorted(path.name for path in self.folder.glob("*.safetensors"))
        if "model.safetensors" in names:
            return self.folder / "model.safetensors"
        if len(names) != 1:  # AutoGPTQ gives its one file another name
            found = f"{', '.join(names)}, and no {INDEX} to join them" if names else "no safetensors file"
            raise CheckpointError(f"{self.name} has {found}")
        return self.folder / names[0]
