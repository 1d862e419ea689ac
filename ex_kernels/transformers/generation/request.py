"""Reads a call that transformers has resolved. Whatever is not listed here raises Unsupported, and takes its loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.generation.exchange import cached_length
from ex_kernels.transformers.generation.sampler import Sampling
from ex_kernels.transformers.layers.decoder import Decoder

ENDLESS = 2**30
_SETTINGS = {
    # They reach us as processors, criteria and inputs.
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings", "do_sample",
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_return_sequences", "token_healing",
    "pad_token_id", "bos_token_id", "eos_token_id", "max_cache_len", "cache_implementation", "use_cache",
    # We read them.
    "output_scores", "output_logits", "return_dict_in_generate", "disable_compile", "compile_config",
    "prefill_chunk_size",
    # A decoder's search for one token at a time ignores them.
    "early_stopping", "length_penalty", "decoder_start_token_id", "transformers_version", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold",
}  # fmt: skip
_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", "streamer"}
_IDLE_ARGUMENTS = {"synced_gpus", "mm_token_type_ids", "mm_encoder_outputs"}  # if they are false, zero or empty
_PROCESSORS = {  # in the order in which `sample` applies them, each with its setting
    RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    TemperatureLogitsWarper: ("temperature", "temperature"),
    TopKLogitsWarper: ("top_k", "top_k"),
    TopPLogitsWarper: ("top_p", "top_p"),
    MinPLogitsWarper: ("min_p", "min_p"),
}


class Prompts(NamedTuple):
    """A left-padded batch. Its columns are the `cached` ones, and then those of `new`."""

    ids: Tensor  # as given, on the host
    new: Tensor  # the last columns of `ids`
    cached: int
    padding: list[int]

    @property
    def lengths(self) -> list[int]:
        return [self.cached + self.new.shape[1] - padding for padding in self.padding]

    @property
    def cached_lengths(self) -> list[int]:
        return [max(self.cached - padding, 0) for padding in self.padding]


class Stops(NamedTuple):
    limit: int  # of new tokens
    tokens: tuple[int, ...]
    pad: int | None  # what follows a sequence's end; if None, the sequence goes on until all have ended
    criteria: Any  # the others, which only the host can judge


class Request(NamedTuple):
    prompts: Prompts
    sampling: Sampling
    stops: Stops
    cache: Any  # transformers', if the caller will see it
    streamer: Any


@functools.cache
def _other_settings() -> dict[str, Any]:
    """Every other setting that this release has, with its default."""
    defaults = _compat.generation_defaults()
    names = vars(GenerationConfig()).keys() - _SETTINGS
    return {name: defaults.get(name) for name in sorted(names) if not name.startswith("_")}


def _check_settings(config: Any) -> None:
    for name, default in _other_settings().items():
        value = getattr(config, name, None)
        if value is not None and value != default and (default is not None or value is not False):
            raise Unsupported(f"{name} is set")
    if config.cache_implementation not in (None, "static", "dynamic"):
        raise Unsupported(f"cache_implementation is {config.cache_implementation!r}")


def _check_arguments(model: Any, arguments: dict[str, Any]) -> None:
    for name in sorted(arguments.keys() - _ARGUMENTS - set(_compat.CACHE_ARGUMENTS)):
        value = arguments[name]
        idle = name in _IDLE_ARGUMENTS and not (value.any() if isinstance(value, Tensor) else value)
        if value is not None and not idle:
            raise Unsupported(f"it is given {name}")
    prepare = model.prepare_inputs_for_generation
    if not getattr(prepare, "__module__", "").startswith("transformers."):
        raise Unsupported("its prepare_inputs_for_generation is not transformers' own")


def _tokens(ids: Tensor, vocab_size: int) -> set[int]:
    return {int(token) for token in ids.flatten().tolist() if 0 <= token < vocab_size}


def _seen_tokens(ids: Tensor, ignored: Tensor | int | None, vocab_size: int) -> Tensor:
    """`ignored` counts the first columns, which escape the penalty. Later releases give each sequence's padding."""
    count, width = ids.shape
    firsts = torch.as_tensor(0 if ignored is None else ignored, device="cpu").reshape(-1, 1)
    if len(firsts) not in (1, count) or firsts.max() > width:
        raise Unsupported("its repetition penalty ignores more than the prompts")
    counted = (torch.arange(width, device="cpu") >= firsts) & (ids >= 0) & (ids < vocab_size)
    return (ids + vocab_size * torch.arange(count, device="cpu")[:, None])[counted]


def _read_sampling(processors: Sequence[Any], draws: bool, ids: Tensor, vocab_size: int) -> Sampling:
    settings: dict[str, Any] = {}
    bans, later, width = set(), list(_PROCESSORS), ids.shape[1]
    for processor in processors:
        kind = type(processor)
        if kind in later:
            later = later[later.index(kind) + 1 :]
            keeps_more = getattr(processor, "min_tokens_to_keep", 1) != 1
            fills = getattr(processor, "filter_value", -torch.inf) != -torch.inf
            if keeps_more or fills:
                raise Unsupported(f"its {kind.__name__} has options of its own")
            name, attribute = _PROCESSORS[kind]
            settings[name] = getattr(processor, attribute)
            if kind is RepetitionPenaltyLogitsProcessor:
                settings["seen"] = _seen_tokens(ids, processor.prompt_ignore_length, vocab_size)
        elif kind is MinLengthLogitsProcessor and settings.keys() <= {"repetition_penalty"}:
            bans.add((processor.min_length - width, *sorted(_tokens(processor.eos_token_id, vocab_size))))
        elif kind is MinNewTokensLengthLogitsProcessor and settings.keys() <= {"repetition_penalty"}:
            steps = processor.prompt_length_to_skip + processor.min_new_tokens - width
            bans.add((steps, *sorted(_tokens(processor.eos_token_id, vocab_size))))
        else:
            raise Unsupported(f"it has a {kind.__name__} among its logits processors")
    if len({ban[1:] for ban in bans}) > 1:
        raise Unsupported("its minimum lengths have different stop tokens")
    steps, *banned = max(bans, default=(0,))
    settings["top_k"] = min(settings.get("top_k", 0), vocab_size)
    return Sampling(draws, banned=tuple(banned), banned_steps=steps, **settings)


def _read_stops(criteria: Sequence[Any], config: Any, width: int, vocab_size: int) -> Stops:
    limit, tokens, others = ENDLESS, set(), StoppingCriteriaList()
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:
            limit = min(limit, max(criterion.max_length - width, 1))
        elif type(criterion) is EosTokenCriteria:
            tokens |= _tokens(criterion.eos_token_id, vocab_size)
        else:
            others.append(criterion)
    pad = None
    if (tokens or others) and any(hasattr(criterion, "eos_token_id") for criterion in criteria):
        pad = _compat.pad_token(config)
        if pad is None or not 0 <= pad < vocab_size:
            raise Unsupported("it has a stop token, but no pad token in its vocabulary")
    return Stops(limit, tuple(tokens), pad, others)


def _read_prompts(ids: Tensor, config: Any, arguments: dict[str, Any], cached: int) -> Prompts:
    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64) or ids.numel() == 0:
        raise Unsupported("its input_ids are not a batch of tokens")
    count, width = ids.shape
    mask = arguments.get("attention_mask")
    if mask is None:
        mask = torch.ones(count, _compat.dropped_mask_length(config) or cached + width, device="cpu")
    mask = mask.cpu()
    columns = mask.shape[-1]
    if mask.shape != (count, columns) or columns not in (width, cached + width) or columns <= cached:
        raise Unsupported("its attention mask, input_ids and cache do not fit together")
    padding = columns - mask.count_nonzero(1)
    positions = torch.arange(columns, device="cpu") - padding[:, None]
    real = positions >= 0
    if not (real[:, -1].all() and (mask == real).all()):
        raise Unsupported("its attention mask is more than left padding")
    if (given := arguments.get("position_ids")) is not None:
        fits = given.dim() >= 2 and given.shape[-2:] in ((1, columns), (count, columns))
        if not fits or ((given.cpu() != positions) & real).any():
            raise Unsupported("its position_ids do not count each sequence's tokens from 0")
    ids = ids.to("cpu", torch.int64)
    return Prompts(ids, ids[:, cached - columns :], cached, padding.tolist())


def read_request(
    model: Any, decoder: Decoder, ids: Tensor, processors: Any, criteria: Any, config: Any, arguments: dict[str, Any]
) -> Request:
    _check_settings(config)
    _check_arguments(model, arguments)
    cache = next((arguments[name] for name in _compat.CACHE_ARGUMENTS if name in arguments), None)
    if cache is not None and not config.use_cache:
        raise Unsupported("it is given a cache, and use_cache=False")
    if not (config.return_dict_in_generate or _compat.is_callers_cache(cache)):
        cache = None
    prompts = _read_prompts(ids, config, arguments, 0 if cache is None else cached_length(cache, decoder, len(ids)))
    sampling = _read_sampling(processors, bool(config.do_sample), prompts.ids, decoder.vocab_size)
    stops = _read_stops(criteria, config, ids.shape[1], decoder.vocab_size)
    return Request(prompts, sampling, stops, cache, arguments.get("streamer"))
