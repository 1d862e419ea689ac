"""How one answer's tokens are chosen: what the user asks for, and the model's own settings for the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

_COLDEST = 1e-4  # below it, the scaled logits could overflow


class Settings(NamedTuple):
    max_new_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token
    repetition_penalty: float | None = None
    seed: int | None = None

    def sampling(self, model: Any) -> dict[str, Any] | None:
        """`temperature`, `top_p` and `top_k`, or None for the likeliest token."""
        config = model.generation_config
        usual = _first(config.temperature, 1.0) if config.do_sample else 0.0
        temperature, top_p = _first(self.temperature, usual), _first(self.top_p, config.top_p, 1.0)
        if temperature < _COLDEST or top_p == 0:
            return None
        top_k = _first(self.top_k, config.top_k, 0)
        return {"temperature": float(temperature), "top_p": float(top_p), "top_k": top_k}

    def for_generate(self, model: Any) -> dict[str, Any]:
        sampling = self.sampling(model)
        arguments = {"max_new_tokens": self.max_new_tokens, "max_length": None, "do_sample": sampling is not None}
        penalty = {} if self.repetition_penalty is None else {"repetition_penalty": float(self.repetition_penalty)}
        return arguments | {"num_beams": 1, "num_return_sequences": 1} | (sampling or {}) | penalty

    def for_batching(self, model: Any) -> dict[str, Any]:
        config = model.generation_config
        sampling = self.sampling(model) or {"temperature": 0.0}
        penalty = float(_first(self.repetition_penalty, config.repetition_penalty, 1.0))
        others = {"min_p": float(config.min_p or 0), "repetition_penalty": penalty}
        seed = {} if self.seed is None else {"seed": self.seed % 2**62}
        return {"max_new_tokens": self.max_new_tokens} | sampling | others | seed


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
