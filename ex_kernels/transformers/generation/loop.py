"""One call of `generate`: the prefill, the steps, and the result in transformers' form."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import MaxLengthCriteria

from ex_kernels.transformers import _compat
from ex_kernels.transformers.common import Unsupported, note
from ex_kernels.transformers.generation import capture, exchange, prefill, steps
from ex_kernels.transformers.generation.context import Angles, Context
from ex_kernels.transformers.generation.pages import PagedCache
from ex_kernels.transformers.generation.request import read_request
from ex_kernels.transformers.generation.sampler import Sampler
from ex_kernels.transformers.generation.stretches import find_stretches
from ex_kernels.transformers.generation.transcript import Transcript
from ex_kernels.transformers.generation.transfers import upload, wait_for
from ex_kernels.transformers.generation.workspace import Workspace, Workspaces, cache_shapes, kept_bytes
from ex_kernels.transformers.layers.decoder import Decoder


def _process_groups(model: Any) -> set[Any]:
    """Those over which `shard_experts` sums."""
    if not (dist.is_available() and dist.is_initialized()):
        return set()
    return {module._ex_group for module in model.modules() if "_ex_group" in vars(module)}


class Generation:
    """Raises Unsupported as it is made, when nothing has changed yet, or not at all."""

    def __init__(
        self,
        model: Any,
        decoder: Decoder,
        ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        arguments: dict[str, Any],
    ) -> None:
        self._model, self._decoder, self._ids, self._config = model, decoder, ids, config
        self._processors, self._criteria = processors, criteria
        self._request = request = read_request(model, decoder, ids, processors, criteria, config, arguments)
        longest = max(request.prompts.lengths)
        self._angles = Angles(decoder, longest, longest + request.stops.limit - 1)
        self._stretches = find_stretches(decoder)
        self._devices = list(dict.fromkeys(stretch.device for stretch in self._stretches))
        groups = _process_groups(model)
        self._has_peers = any(dist.get_world_size(group) > 1 for group in groups)
        self._captures = not config.disable_compile and self._can_capture(groups)
        self._rows = steps.padded_rows(len(ids)) if self._captures else len(ids)

    def _can_capture(self, groups: set[Any]) -> bool:
        try:
            capture.check_devices(self._devices, self._decoder.dtype)
            if any("cuda:nccl" not in dist.get_backend_config(group) for group in groups):
                raise Unsupported("only NCCL's sums can be captured")
        except Unsupported as reason:
            if any(device.type == "cuda" for device in self._devices):
                note(f"ex_kernels decodes {type(self._model).__name__} without CUDA graphs, because {reason}.")
            return False
        return True

    def run(self, workspaces: Workspaces) -> Any:
        # While a graph holds NCCL's kernels, destroy_process_group waits for ever.
        limit = kept_bytes(self._devices) if self._captures and not self._has_peers else 0
        shapes = cache_shapes(self._decoder)
        with (workspaces if self._captures else Workspaces()).borrow(shapes, self._devices, limit) as workspace:
            transcript = self._decode(workspace, limit)
        sequences = transcript.sequences()
        wait_for(sequences.device)
        for criterion in self._criteria:
            if type(criterion) is MaxLengthCriteria:
                criterion(sequences[:, :-1], None)  # it warns of positions beyond the model's
        if self._request.streamer is not None:
            self._request.streamer.end()
        if not self._config.return_dict_in_generate:
            return sequences
        scores, logits = (None if kept is None else tuple(kept) for kept in (transcript.scores, transcript.logits))
        return _compat.generation_output(sequences, scores, logits, self._request.cache)

    def _piece_size(self) -> int:
        prompts, chunk = self._request.prompts, self._config.prefill_chunk_size
        if self._has_peers:  # which must all cut their prompts alike
            size = prefill.USUAL_PIECE
        else:
            hidden_size = self._model.get_input_embeddings().weight.shape[1]
            size = prefill.piece_size(sum(prompts.lengths) - sum(prompts.cached_lengths), hidden_size, self._devices)
        return min(size, chunk * len(prompts.ids)) if chunk else size

    def _prepare(self, workspace: Workspace, spare_bytes: int) -> Context:
        decoder, request = self._decoder, self._request
        cache = workspace.cache = workspace.cache or PagedCache(decoder.layers, decoder.dtype, spare_bytes)
        block = min(request.stops.limit - 1, steps.BLOCK_STEPS)
        lengths = [length + block for length in request.prompts.lengths]
        whole = () if request.cache is None else exchange.whole_windows(request.cache, cache)
        cache.begin(lengths, block * len(lengths), whole)
        if request.prompts.cached:
            exchange.read_cache(request.cache, cache, request.prompts.padding, request.prompts.cached)
        key = self._rows, request.sampling.kind
        if key not in workspace.samplers:
            workspace.samplers[key] = Sampler(request.sampling, self._rows, decoder.vocab_size, decoder.head_device)
        workspace.samplers[key].begin(request.sampling)
        return Context(decoder, self._stretches, self._angles, workspace, cache, workspace.samplers[key])

    def _decode(self, workspace: Workspace, spare_bytes: int) -> Transcript:
        """The workspace is written in inference mode alone. What the caller gets, or runs, is in the caller's mode."""
        request, prompts, device = self._request, self._request.prompts, self._decoder.head_device
        columns = prompts.cached + prompts.new.shape[1]
        with torch.inference_mode():
            context = self._prepare(workspace, spare_bytes)
        cache, sampler = context.cache, context.sampler
        room = None if request.cache is None else exchange.capacity(request.cache, cache)
        limit = request.stops.limit if room is None else min(request.stops.limit, room - columns + 1)
        full = f"generate: the static cache is full, at {room} tokens"
        if limit < 1:
            raise RuntimeError(full)

        transcript = Transcript(request, self._ids, self._processors, self._config, device, self._captures)
        decode = steps.Steps(context, prompts.lengths, limit - 1, self._rows, self._captures)
        returns_states = request.cache is not None and bool(cache.recurrent)
        with torch.inference_mode():
            logits = prefill.prefill(context, prompts, self._piece_size())
            tokens = sampler.choose(logits, upload(sampler.draw(len(logits)), device))
        tokens = transcript.add(logits, tokens)
        while len(transcript) < limit and not transcript.is_over:
            with torch.inference_mode():
                sampler.accept(tokens)
                logits, tokens = decode.run(tokens, transcript.all_ended() if returns_states else None)
            tokens = transcript.add(logits, tokens)
        transcript.finish()

        if limit < request.stops.limit and not transcript.is_over:
            raise RuntimeError(full)
        if request.cache is not None:
            exchange.extend_cache(request.cache, cache, prompts.padding, prompts.cached, columns + len(transcript) - 1)
        return transcript
