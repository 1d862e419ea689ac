"""The private names of transformers' continuous batching, as `_compat.py` has the others.

Its manager, queues, request states and schedulers run as they are. We replace what lies below them, the cache and the
processor that runs a batch, with an `Engine`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ex_kernels.transformers import _compat
from ex_kernels.transformers._version import lacks
from ex_kernels.transformers.batching.choice import SETTING_TYPES, Choice, check_settings
from ex_kernels.transformers.batching.engine import USUAL_SEATS, Chosen, Engine, Options
from ex_kernels.transformers.batching.seats import Span
from ex_kernels.transformers.common import NAME, logger, note

try:
    from transformers import (
        ContinuousBatchingConfig,
        MinPLogitsWarper,
        TemperatureLogitsWarper,
        TopKLogitsWarper,
        TopPLogitsWarper,
    )
    from transformers.generation.continuous_batching.continuous_api import (
        BackgroundThreadStatus,
        ContinuousBatchingManager,
        ContinuousBatchProcessor,
        ContinuousMixin,
    )
    from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING
except ImportError as error:
    raise lacks(error) from error

_WARPERS = {
    TemperatureLogitsWarper: "temperature", TopKLogitsWarper: "top_k", TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}  # fmt: skip


class _Cache:
    """The engine's seats, under the names that the releases' schedulers and servers ask a cache for."""

    use_prefix_sharing = allow_block_sharing = False
    read_cache_limit = None
    num_full_attention_groups = block_size = 1
    max_blocks_per_request = max_block_table_length = max_decode_fast_path_length = 0  # they choose stock's kernels
    pool = SimpleNamespace(try_to_free_sectors=lambda: None)

    def __init__(self, engine: Engine) -> None:
        self._seats, self.free_blocks = engine.seats, engine.release
        self.num_blocks, self.max_single_request_tokens = engine.seats.pages, engine.seats.longest

    def can_hold_request(self, length: int) -> bool:
        return length <= self._seats.longest

    def can_store_request_tokens(self, state: Any, count: int) -> bool:
        return self._seats.reserve(state.request_id, state.position_offset + count)

    def get_num_free_blocks(self) -> int:
        return self._seats.free_pages

    def compute_free_capacity(self) -> float:
        return self._seats.free_pages / self._seats.pages

    def count_new_complete_blocks(self, state: Any, count: int) -> int:
        return 0  # they matter to shared prefixes alone

    def evict_cached_blocks(self) -> bool:
        return False

    def release_memory(self) -> int:
        note("ex_kernels keeps the cache of continuous batching on its device during a pause.")
        return 0

    def restore_memory(self) -> bool:
        return True


def _check_request(state: Any, vocab_size: int, longest: int) -> None:
    ids = state.initial_tokens = [operator.index(token) for token in state.initial_tokens]
    if not ids:
        raise ValueError("the prompt is empty")
    if min(ids) < 0 or max(ids) >= vocab_size:
        raise ValueError(f"the prompt has a token outside the vocabulary of {vocab_size}")
    if len(ids) >= longest:
        raise ValueError(f"the prompt has {len(ids)} tokens, but the cache holds {longest}, with the answer")
    if state.max_new_tokens is not None and operator.index(state.max_new_tokens) < 1:
        raise ValueError(f"max_new_tokens is {state.max_new_tokens}, but needs to be at least 1")
    check_settings(state.logit_processor_kwargs)


class _Admission:
    """Mixed into one of transformers' schedulers. A bad request fails here, before it shares a batch."""

    cache: Any
    active_requests: dict[str, Any]
    waiting_requests: dict[str, Any]
    vocab_size: int
    refuse: Callable[[Any, Exception], None]
    new_seed: Callable[[], int]

    def _allocate_blocks_if_needed(self, state: Any, count: int) -> bool:
        return self.cache.can_store_request_tokens(state, count)  # which later releases call themselves

    def add_waiting_request(self, state: Any) -> None:
        """Each of `num_return_sequences` is a request of its own."""
        children, state.num_children = state.num_children, 0
        states = [state, *(state.fork(f"{state.request_id}__child#{number}") for number in range(children))]
        for number, each in enumerate(states):
            try:
                if each.request_id in self.active_requests or each.request_id in self.waiting_requests:
                    raise ValueError(f"another request has the id {each.request_id!r}")
                _check_request(each, self.vocab_size, self.cache.max_single_request_tokens)
            except (TypeError, ValueError) as error:
                self.refuse(each, error)
                continue
            settings = each.logit_processor_kwargs
            settings["seed"] = settings["seed"] + number if "seed" in settings else self.new_seed()
            super().add_waiting_request(each)  # type: ignore[misc]


@functools.cache
def _scheduler_class(kind: str) -> type:
    return type(SCHEDULER_MAPPING[kind].__name__, (_Admission, SCHEDULER_MAPPING[kind]), {})


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


class _Processor(ContinuousBatchProcessor):
    """It stays one batch ahead of the tokens that it reads, so the host's work is hidden behind the device's."""

    def __init__(self, manager: Manager) -> None:
        config = self.cb_config = manager.continuous_batching_config
        self.input_queue = manager.input_queue if manager.is_tp_driver else None
        self.cancel_queue = manager.cancel_queue if manager.is_tp_driver else None
        self.output_router, self.background_thread_status = manager.output_router, manager.background_thread_status
        self.distributed_helper, self.logit_processor = manager.distributed_helper, manager.logit_processor
        self.use_async_batching = False  # stock's own, which needs its inputs and outputs
        self.inputs_and_outputs: Any = SimpleNamespace(compute_stream=None)
        self.offloading_manager: Any = SimpleNamespace(free_all_waiting_cpu_caches=lambda: None)
        if manager.options.has_peers:
            self.distributed_helper.set_tp_seed(config.seed, manager.model.device)

        self.engine = engine = Engine(manager.model, manager.options)
        self.cache: Any = _Cache(engine)
        self.scheduler: Any = _scheduler_class(config.scheduler_type)(
            cache=self.cache, safety_margin=config.safety_margin, max_requests_per_batch=engine.seats.count
        )
        generator = None if config.seed is None else torch.Generator().manual_seed(config.seed)
        self.scheduler.vocab_size, self.scheduler.refuse = engine.vocab_size, self.output_router.fail_and_deliver
        self.scheduler.new_seed = functools.partial(_draw_seed, generator)
        self._choice, self._arrivals = manager.choice, manager.arrivals
        self._scheduled: list[Any] = []
        self._launched: list[tuple[list[Any], Chosen]] = []
        self._is_ahead = self._was_empty = False

    def __del__(self) -> None:
        """Stock's collects garbage and empties the allocator, which takes longer than many steps."""

    def __repr__(self) -> str:
        return object.__repr__(self)

    def prepare_next_batch(self) -> bool:
        scheduler = self.scheduler
        if self._update_tp_group_state():
            return False
        if self._arrivals.locked() and self.distributed_helper.tp_size == 1:
            with self._arrivals:
                pass  # requests that are added together are scheduled together, so a call repeats its batches
            if self._update_tp_group_state():
                return False
        scheduler.clear_cancelled_requests()
        self._was_empty = not scheduler.active_requests
        if self._was_empty:
            scheduler.block_new_requests = False
        scheduled: list[Any] | None = []
        if scheduler.has_pending_requests():
            scheduled = scheduler.schedule_batch(self.engine.batch_tokens, 2**62)[0]
        if scheduled is None and not self._launched:
            self._evict()
        self._scheduled = scheduled or []
        return scheduled is None or bool(scheduled or self._launched)

    def _evict(self) -> None:
        """The cache is full, so the newest request waits, and will read its prompt and its answer so far again."""
        note("ex_kernels starts requests afresh, because the cache of continuous batching is full.")
        state = next(reversed(self.scheduler.active_requests.values()))
        self.scheduler.finish_request(state.request_id)
        self.scheduler.add_waiting_request(state.create_equivalent_initial_request())
        self.scheduler.block_new_requests = True

    def _take_span(self, scheduled: Any) -> Span | None:
        """None if the request's last token is already on its way."""
        state, start = scheduled.state, scheduled.state.position_offset
        seat, prompt = self.engine.seats.taken[state.request_id], state.initial_tokens
        end = start + scheduled.query_length
        if state.max_new_tokens is not None and end - len(prompt) >= state.max_new_tokens:
            return None
        if start == 0:
            self.engine.chooser.seat(seat, self._choice._replace(**state.logit_processor_kwargs), prompt)
        state.position_offset = end
        if scheduled.has_new_token:
            state.tokens_to_process = [-1]  # the scheduler only counts them
        return Span(seat, start, end, prompt[start:end] if start < len(prompt) else None, scheduled.has_new_token)

    def _launch(self) -> None:
        scheduler = self.scheduler
        taken = [(each.state, span) for each in self._scheduled if (span := self._take_span(each)) is not None]
        if not taken:
            return
        if self._was_empty:
            states = *scheduler.active_requests.values(), *scheduler.waiting_requests.values()
            self.engine.begin([(len(state.initial_tokens), state.max_new_tokens) for state in states])
        taken.sort(key=lambda pair: pair[1].ids is not None)
        if (chosen := self.engine.launch([span for _, span in taken])) is not None:
            self._launched.append(([state for state, span in taken if span.chooses], chosen))
            self._is_ahead = True

    def _generation_step(self, model: Any) -> None:
        self._is_ahead = False
        try:
            with torch.inference_mode():
                self._launch()
        except torch.OutOfMemoryError as error:
            logger.error("ex_kernels fails the running requests of continuous batching: %s", error)
            self.update_batch()
            for state in list(self.scheduler.active_requests.values()):
                self._fail(state, error)
            self.engine.close(failed=True)

    def _fail(self, state: Any, error: Exception) -> None:
        self.output_router.fail_and_deliver(state, error)
        self.scheduler.finish_request(state.request_id)

    def update_batch(self) -> None:
        scheduler, longest = self.scheduler, self.engine.seats.longest
        while len(self._launched) > self._is_ahead:
            states, chosen = self._launched.pop(0)
            outputs = []
            for state, (token, logprob) in zip(states, chosen.result(), strict=True):
                if scheduler.active_requests.get(state.request_id) is not state:
                    continue  # it has ended, or was cancelled, since the batch began
                if state.update_and_check_completion(token, logprob):
                    scheduler.finish_request(state.request_id)
                    scheduler.block_new_requests = False
                    outputs.append(state.to_generation_output())
                elif len(state.initial_tokens) + state.generated_len() >= longest:
                    self._fail(state, RuntimeError(f"the request has filled the cache, at {longest} tokens"))
                elif state.streaming:
                    outputs.append(state.to_generation_output())
            if outputs:
                self.output_router.deliver_batch(outputs)


def _read_choice(config: Any, processors: Any, gives_logprobs: bool) -> tuple[Choice, Callable[..., Tensor] | None]:
    """The requests' default settings, and transformers' processors if our op cannot stand for them all."""
    choice = Choice(temperature=float(bool(config.do_sample)), repetition_penalty=config.repetition_penalty or 1.0)
    if processors and (gives_logprobs or any(type(each) not in _WARPERS for each in processors)):
        return choice, lambda logits: processors(logits.new_zeros(len(logits), 1, dtype=torch.int64), logits)
    return choice._replace(**{_WARPERS[type(each)]: getattr(each, _WARPERS[type(each)]) for each in processors}), None


class _WithFullAttention:
    """The model as the manager's constructor sees it, which refuses kinds of layers that its own cache lacks."""

    def __init__(self, model: Any) -> None:
        self._model, self.config = model, copy.copy(model.config.get_text_config())
        vars(self.config)["layer_types"] = ["full_attention"] * self.config.num_hidden_layers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def eval(self) -> _WithFullAttention:
        return self


class Manager(ContinuousBatchingManager):
    """What `init_continuous_batching` gives for a patched model."""

    def __init__(self, model: Any, generation_config: Any, config: Any, hints: Any) -> None:
        if config.scheduler_type not in SCHEDULER_MAPPING:
            raise ValueError(f"scheduler_type is {config.scheduler_type!r}, but needs one of {list(SCHEDULER_MAPPING)}")
        plain, for_stock = copy.copy(generation_config), copy.copy(config)
        plain.repetition_penalty, for_stock.per_request_processors = None, False  # we do both ourselves
        plain.eos_token_id = -1 if plain.eos_token_id is None else plain.eos_token_id
        stand_in: Any = _WithFullAttention(model.eval())
        super().__init__(stand_in, plain, for_stock, hints)
        self.model = model
        self._use_prefix_sharing = False
        self.arrivals = threading.Lock()
        self.choice, process = _read_choice(
            generation_config, self.logit_processor.logits_processor, config.return_logprobs
        )
        self.logit_processor: Any = SimpleNamespace(supported_keys=SETTING_TYPES, check_kwargs=lambda settings: None)
        count, prompt, new = (
            (hints.num_requests, hints.max_prompt_length, hints.max_generated_length) if hints else (0, 0, 0)
        )
        self.options = Options(
            seats=config.max_requests_per_batch or min(count, USUAL_SEATS) or None,
            batch_tokens=config.max_batch_tokens,
            cache_tokens=config.num_blocks and config.num_blocks * (config.block_size or config.page_size),
            cache_share=config.max_memory_percent,
            expected_length=prompt + new if new else None,
            captures=config.use_cuda_graph is None or config.cuda_graph_booleans[1],
            has_peers=self.distributed_helper.tp_size > 1,
            process=process,
            gives_logprobs=config.return_logprobs,
        )

    def switch_to_cb_friendly_attn(self, *_: Any, **__: Any) -> None:
        """Our attention stays."""

    def _create_batch_processor(self) -> Any:
        return self.batch_processor or _Processor(self)

    _get_batch_processor = _create_batch_processor  # in later releases

    def warmup(self) -> None:
        """A graph is captured when a batch first needs it."""
        self.batch_processor = self._create_batch_processor()
        self.warmed_up = True

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._run_generation_loop(*args, **kwargs)
        finally:
            processor: Any = self.batch_processor
            self.batch_processor = None  # the model may change before the next start
            if processor is not None:
                processor.engine.close(failed=self.background_thread_status.fatal_error is not None)

    def add_requests(self, *args: Any, **kwargs: Any) -> list[str]:
        with contextlib.nullcontext() if self.input_queue.maxsize else self.arrivals:
            return super().add_requests(*args, **kwargs)

    def stop(
        self, block: bool = True, timeout: float | None = None, keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:  # fmt: skip
        """Unlike stock's, it wakes the loop, and neither collects garbage nor empties the allocator."""
        status: Any = self.background_thread_status
        if self._generation_thread is None:
            self.batch_processor = None
            return
        if hasattr(status, "is_pause_requested") and status.is_pause_requested(local=True):
            raise RuntimeError("stop: this thread holds a pause, so the loop could never end")
        urgency = BackgroundThreadStatus.HARD_STOP if hard_stop else BackgroundThreadStatus.FLUSH_AND_STOP
        status.request_stop(urgency, self.distributed_helper.global_rank)
        (vars(self).get("_wake_up_loop") or vars(self)["_has_new_requests"]).set()
        if block:
            self.join(time.perf_counter(), timeout)
        if keep_for_next_session:
            vars(self.model)["_cached_continuous_batching_manager"] = self


def wrap_manager_factory() -> None:
    """`generate_batch` and transformers' server get their manager from it. Other models pass straight through."""
    stock = ContinuousMixin.init_continuous_batching

    @functools.wraps(stock)
    def init_continuous_batching(
        model: Any, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> Any:
        is_ours = "_ex_loop" in vars(model) and vars(model).get("_cached_continuous_batching_manager") is None
        if is_ours and _compat.attention_implementation(model.config.get_text_config()) != NAME:
            name, is_ours = type(model).__name__, False
            note(f"ex_kernels leaves continuous batching of {name} to transformers, because its attention is not ours.")
        if not is_ours:
            return stock(model, generation_config, continuous_batching_config, workload_hints)
        generation_config = generation_config or model.generation_config
        config = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
        return Manager(model, generation_config, config or ContinuousBatchingConfig(), workload_hints)

    ContinuousMixin.init_continuous_batching = init_continuous_batching  # type: ignore[method-assign, assignment]
