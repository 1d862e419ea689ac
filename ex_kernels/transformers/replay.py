"""The name that models pickled by release 0.1 hold."""

from __future__ import annotations

from typing import Any

from ex_kernels.transformers.common import ModelMethod


class StepChooser(ModelMethod):
    """Stands in for `get_compiled_call`, and leaves it to transformers."""

    def __call__(self, compile_config: Any) -> Any:
        return type(self.model).get_compiled_call(self.model, compile_config)
