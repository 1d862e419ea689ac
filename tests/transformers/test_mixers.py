"""The latent attention and delta rule mixers against transformers' own modules, on the same weights."""

import copy
import importlib
import weakref
from contextlib import nullcontext
from itertools import accumulate, pairwise

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("transformers.models")

import transformers

import ex_kernels
from ex_kernels.transformers.common import Unsupported
from ex_kernels.transformers.layers import absorbed, latent, stock_states
from ex_kernels.transformers.layers.batch import Batch, Pages, States
from ex_kernels.transformers.layers.delta import DeltaRule
from ex_kernels.transformers.layers.linear import QuantizedLinear
from support import assert_rows_close, assert_same_bits, tier

PAGE, POSITIONS = 16, 64
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.0}
LATENT = {
    "num_attention_heads": 3, "num_key_value_heads": 3, "kv_lora_rank": 64, "q_lora_rank": 32,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "hidden_size": 96,
}  # fmt: skip
DELTA = {
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"], "hidden_size": 96,
}  # fmt: skip
# The model's folder, its classes' prefix, and its settings.
FAMILIES = {
    "v2": ("deepseek_v2", "DeepseekV2", LATENT | {"q_lora_rank": None, "rope_parameters": YARN}),
    "v3": ("deepseek_v3", "DeepseekV3", LATENT | {"rope_parameters": YARN, "attention_bias": True}),
    "v3_halves": ("deepseek_v3", "DeepseekV3", LATENT | {"rope_interleave": False}),
    "glm": ("glm4_moe_lite", "Glm4MoeLite", LATENT | {"v_head_dim": 48}),
    "qwen3_5": ("qwen3_5", "Qwen3_5", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe", "Qwen3_5Moe", DELTA),
    "qwen3_next": ("qwen3_next", "Qwen3Next", DELTA),
}
each_family = pytest.mark.parametrize("family", FAMILIES)
each_kind = pytest.mark.parametrize("family", ["v3", "qwen3_next"])


class Pair:
    """Our mixer on `device`, and transformers' module with the same values in float64 on the CPU."""

    def __init__(self, family, device, **settings):
        folder, prefix, usual = FAMILIES[family]
        code = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        config = getattr(code, f"{prefix}TextConfig", None) or getattr(code, f"{prefix}Config")
        self.config = config(num_hidden_layers=2, attn_implementation="sdpa", **copy.deepcopy(usual | settings))
        self.device, self.is_latent = torch.device(device), "kv_lora_rank" in usual
        self.dtype = torch.float16 if self.device.type == "cuda" else torch.float32
        torch.manual_seed(0)
        module = getattr(code, prefix + ("Attention" if self.is_latent else "GatedDeltaNet"))(self.config, 0)
        for name, weight in module.requires_grad_(False).eval().named_parameters():
            weight.normal_(1 if "norm" in name else 0, weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.3)
        self.angles = {}
        if self.is_latent:
            self.rotary = getattr(code, f"{prefix}RotaryEmbedding")(self.config)
            turns = torch.arange(POSITIONS)[:, None] * self.rotary.inv_freq
            self.angles[""] = (torch.cat([turns.cos(), turns.sin()], 1) * self.rotary.attention_scaling).to(device)
        else:
            module.A_log.copy_(torch.linspace(-5, 1, len(module.A_log)))  # from a long memory to none
        self.stock = copy.deepcopy(module.to(self.dtype)).double()
        self.module = module.to(device)
        self.mixer = (latent.LatentAttention if self.is_latent else DeltaRule)(self.module, 0)

    def pack(self, name, format, act_order=False, bias=False, **options):
        weight = getattr(self.stock, name).weight.to(self.dtype)
        order = torch.randperm(weight.shape[1])[None] if act_order else None
        weight = weight if order is None else weight[:, order[0]]
        # Joined parts keep their own global scales.
        parts = [ex_kernels.quantize(part / (1 + 3 * i), format, **options) for i, part in enumerate(weight.chunk(2))]
        bias = torch.randn(len(weight)).to(self.dtype) if bias else None
        packed = QuantizedLinear(ex_kernels.QuantizedWeight.cat(parts, 1), bias, order)
        setattr(self.module, name, packed.to(self.device))
        self.mirror(name)

    def mirror(self, name):
        packed, plain = getattr(self.module, name), getattr(self.stock, name)
        plain.weight.copy_(packed.dequantize())
        plain.bias = None if packed.bias is None else nn.Parameter(packed.bias.cpu().double(), requires_grad=False)

    def tokens(self, *shape):
        return torch.randn(*shape, self.config.hidden_size).to(self.dtype)

    def ints(self, values):
        return torch.tensor(list(values), device=self.device)

    def batch(self, past, begins, counts, padding=None):
        positions = [
            position for begin, count in zip(begins, counts, strict=True) for position in range(begin, begin + count)
        ]
        return Batch(self.ints([0, *accumulate(counts)]), max(counts), self.ints(positions), self.angles, past, padding)

    def project(self, hidden):
        return [linear(hidden.to(self.device)) for linear in self.mixer.projections]

    def theirs(self, hidden, cache=None, begin=0, real=None, module=None):
        """`real [B, L]` marks the tokens that are no padding, the cached ones too."""
        module, end = module or self.stock, begin + hidden.shape[1]
        hidden = hidden.to(next(module.parameters()))
        if not self.is_latent:
            return module(hidden, cache, None if real is None else real[:, begin:end].to(hidden.device))
        places = torch.arange(cache.get_mask_sizes(hidden.shape[1], 0)[0] if cache else end)
        seen = places <= places[begin:end, None]
        if real is not None:  # padding sees itself, so that no row is empty
            seen = seen & (places >= (~real).sum(1)[:, None, None, None]) | (places == places[begin:end, None])
        angles = self.rotary(hidden, places[None, begin:end].to(hidden.device))
        keyword = "cache" if hasattr(transformers.Cache, "get_conv_state") else "past_key_values"
        return module(hidden, position_embeddings=angles, attention_mask=seen.to(hidden.device), **{keyword: cache})[0]

    def check(self, result, answer):
        assert result.dtype == self.dtype
        assert_rows_close(result, answer.cpu().double(), floor=40 if self.dtype == torch.float32 else 12)


class PagedPast:
    """Pages and slots in no order. What was never written is NaN."""

    def __init__(self, pair, count):
        self.pair, self.lengths, memory = pair, [0] * count, pair.mixer.memory
        self.tables = torch.randperm(count * POSITIONS // PAGE).view(count, -1)
        like = {"dtype": pair.dtype, "device": pair.device}
        if pair.is_latent:
            self.rows = torch.full((self.tables.numel(), PAGE, sum(memory)), torch.nan, **like)
        else:
            self.conv = torch.zeros(count, *memory[:2], **like)
            self.recurrent = torch.zeros(count, *memory[2:], device=pair.device)

    def advance(self, counts):
        """The next batch. A sequence with no new token is left out."""
        pair, chosen = self.pair, [i for i, count in enumerate(counts) if count]
        begins, ends = [self.lengths[i] for i in chosen], [self.lengths[i] + counts[i] for i in chosen]
        spans = zip(chosen, begins, ends, strict=True)
        self.slots = pair.ints(
            int(self.tables[i, j // PAGE]) * PAGE + j % PAGE for i, *span in spans for j in range(*span)
        )
        self.sequences = self.tables[chosen].to(pair.device, torch.int32), pair.ints(ends), None, max(ends)
        self.ids = pair.ints(len(counts) - 1 - i for i in chosen)
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        return pair.batch(self, begins, [counts[i] for i in chosen])

    def append_latents(self, layer, rows):
        ex_kernels.write_cache(rows[:, None], self.rows[:, None], self.slots)
        return Pages(self.rows, None, *self.sequences)

    def states(self, layer, memory):
        return nullcontext(States(self.conv, self.recurrent, self.ids))


class StockPast:
    def __init__(self, pair, cache, hidden, length, starts):
        self.pair, self.cache, self.hidden, self.length, self.starts = pair, cache, hidden, length, starts

    def append_latents(self, layer, rows):
        count, ints = len(self.hidden), self.pair.ints
        held = stock_states.append_latents(self.cache, layer, rows, count, self.pair.mixer.memory)
        return Pages(
            held, None, ints(range(count))[:, None], ints([self.length] * count), None, held.shape[1], self.starts
        )

    def states(self, layer, memory):
        stock_states.check_states(self.cache, layer, memory, len(self.hidden), self.hidden)
        return stock_states.states(self.cache, layer, memory, len(self.hidden), self.hidden)


def on_stock_cache(pair, hidden, cache, begin=0, real=None):
    count, new, _ = hidden.shape
    starts = padding = None
    if real is not None:
        starts, padding = (~real).sum(1).to(pair.device), ~real[:, begin : begin + new].flatten().to(pair.device)
    past = StockPast(pair, cache, hidden.to(pair.device), begin + new, starts)
    batch = pair.batch(past, [begin] * count, [new] * count, padding)
    return pair.mixer(pair.project(hidden.flatten(0, 1)), batch).unflatten(0, (count, new))


def check_steps(pair, steps):
    """Each step says how many new tokens each sequence has."""
    counts = list(zip(*steps, strict=True))
    prompts, past = [pair.tokens(sum(own)) for own in counts], PagedPast(pair, len(counts))
    pieces = zip(*(prompt.split(own) for prompt, own in zip(prompts, counts, strict=True)), strict=True)
    outputs = [
        pair.mixer(pair.project(torch.cat(hidden)), past.advance(step)).split(step)
        for step, hidden in zip(steps, pieces, strict=True)
    ]
    for prompt, own in zip(prompts, zip(*outputs, strict=True), strict=True):
        pair.check(torch.cat(own), pair.theirs(prompt[None])[0])


@each_family
def test_uneven_sequences_in_pieces_and_then_token_by_token(device, family):
    check_steps(Pair(family, device), [(21, 0, 3), (1, 35, 18), (2, 1, 0), (1, 1, 1), (0, 1, 1)])


@each_kind
def test_one_sequence_that_starts_with_one_token(device, family):
    check_steps(Pair(family, device), [(1,), (1,), (30,), (1,)])


@pytest.mark.parametrize("settings", [
    {"qk_nope_head_dim": 128, "v_head_dim": 128}, {"qk_nope_head_dim": 192, "v_head_dim": 256},
], ids=["deepseek", "glm"])  # fmt: skip
def test_published_latent_sizes(device, settings):
    pair = Pair("v3", device, kv_lora_rank=512, qk_rope_head_dim=64, **settings)
    check_steps(pair, [(20, 3), (18, 1), (1, 1)])


def test_a_long_past_is_expanded_a_stretch_at_a_time(device, monkeypatch):
    pair, expanded = Pair("v3", device), []
    expand = pair.mixer._expand
    monkeypatch.setattr(latent, "STRETCH_ROWS", 14)
    monkeypatch.setattr(pair.mixer, "_expand", lambda rows: expanded.append(len(rows)) or expand(rows))
    check_steps(pair, [(40, 0), (0, 9), (3, 4)])
    assert expanded == [40, 9, 7] + [14] * 6


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"group_size": 32, "symmetric": False, "act_order": True, "bias": True}),
        *((format, {}) for format in ("int8", "fp8", "mxfp4", "nvfp4")),
    ],
)
def test_a_packed_kv_b_proj(device, format, options):
    pair = Pair("v2", device)
    pair.pack("kv_b_proj", format, **options)
    check_steps(pair, [(5, 2), (3, 1), (1, 1), (1, 0)])


@pytest.mark.parametrize(
    ("family", "names"), [("v3", ["o_proj"]), ("qwen3_5", ["in_proj_z", "out_proj"]), ("qwen3_next", ["in_proj_qkvz"])]
)
def test_other_packed_projections(device, family, names):
    pair = Pair(family, device)
    for name in names:
        pair.pack(name, "int4", act_order=True, group_size=32)
    check_steps(pair, [(5, 2), (1, 1)])


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_decode_follows_a_packed_weight_and_leaves_nothing_in_the_model(mode):
    with mode():
        pair, steps = Pair("v2", "cpu"), [(3,), (1,)]
        pair.pack("kv_b_proj", "int4")
        names, attributes = list(pair.module.state_dict()), list(vars(pair.module.kv_b_proj))
        check_steps(pair, steps)
        assert (list(pair.module.state_dict()), list(vars(pair.module.kv_b_proj))) == (names, attributes)
        packed = pair.module.kv_b_proj
        address = absorbed._HALVES[packed.codes].to_keys.data_ptr()
        packed.load_state_dict(packed.state_dict() | {"codes": packed.codes.flip(1)})
        pair.mirror("kv_b_proj")
        check_steps(pair, steps)
        assert absorbed._HALVES[packed.codes].to_keys.data_ptr() == address
        packed.scales = packed.scales / 2
        pair.mirror("kv_b_proj")
        check_steps(pair, [(1,), (1,)])
    halves = weakref.ref(absorbed._HALVES[packed.codes])
    packed.codes = packed.codes.clone()
    assert halves() is None


def new_cache(pair, kind):
    if kind == "static":
        return transformers.StaticCache(config=pair.config, max_cache_len=48)
    return transformers.DynamicCache(config=pair.config)


def assert_same_cache(pair, ours, theirs):
    ours, theirs = vars(ours.layers[0]), vars(theirs.layers[0])
    assert ours.keys() == theirs.keys()
    for name in ours.keys() - {"dtype", "device"}:
        own, other = (value[0] if isinstance(value, dict) else value for value in (ours[name], theirs[name]))
        if isinstance(own, torch.Tensor) and own.is_floating_point():
            assert own.dtype == (torch.float32 if name == "recurrent_states" else pair.dtype)
            pair.check(own.flatten(1).to(pair.dtype), other.flatten(1))
        else:
            assert own == other, name


@pytest.mark.parametrize("family", ["v2", "v3", "v3_halves", "qwen3_5_moe", "qwen3_next"])
@pytest.mark.parametrize(("kind", "padded"), [("dynamic", False), ("dynamic", True), ("static", True)])
def test_a_cache_of_transformers_ends_as_its_own_module_leaves_it(device, family, kind, padded):
    pair = Pair(family, device)
    ours, theirs, hidden = new_cache(pair, kind), new_cache(pair, kind), pair.tokens(3, 30)
    real = torch.arange(30) >= torch.tensor([0, 2, 6] if padded else [0] * 3)[:, None]
    for begin, end in pairwise([0, 3, 4, 23, 24, 25]):
        given, kept = real if padded else None, real[:, begin:end]
        answer = pair.theirs(hidden[:, begin:end], theirs, begin, given)
        pair.check(on_stock_cache(pair, hidden[:, begin:end], ours, begin, given)[kept], answer[kept])
        assert_same_cache(pair, ours, theirs)


@each_kind
def test_reordered_beams_and_turns_with_the_stock_module(family):
    pair, beams = Pair(family, "cpu"), torch.tensor([1, 1, 0])
    cache, hidden = new_cache(pair, "dynamic"), pair.tokens(3, 9)
    on_stock_cache(pair, hidden[:, :5], cache)
    cache.reorder_cache(beams)
    hidden = hidden[beams]
    outputs = [
        on_stock_cache(pair, hidden[:, 5:6], cache, 5),
        pair.theirs(hidden[:, 6:7], cache, 6, module=pair.module),
        on_stock_cache(pair, hidden[:, 7:], cache, 7),
    ]
    pair.check(torch.cat(outputs, 1), pair.theirs(hidden)[:, 5:])


@each_kind
def test_no_cache_and_one_that_was_reset(device, family):
    pair = Pair(family, device)
    cache, hidden = new_cache(pair, "static"), pair.tokens(2, 7)
    on_stock_cache(pair, pair.tokens(2, 4), cache)
    cache.reset()
    for past in (None, cache):
        pair.check(on_stock_cache(pair, hidden, past), pair.theirs(hidden))


def test_padding_passes_a_projection_s_bias_on():
    pair = Pair("qwen3_5", "cpu")
    pair.pack("in_proj_qkv", "int8", bias=True)
    hidden, real = pair.tokens(1, 6), torch.arange(6)[None] >= 3
    pair.check(on_stock_cache(pair, hidden, None, real=real)[real], pair.theirs(hidden, real=real)[real])


def test_caches_that_cannot_be_served_are_refused_untouched():
    pair = Pair("qwen3_5", "cpu")
    memory, hidden = pair.mixer.memory, pair.tokens(2, 3)
    used, recording = new_cache(pair, "dynamic"), new_cache(pair, "dynamic")
    on_stock_cache(pair, hidden, used)
    recording.activate_past_recording()
    before = used.layers[0].recurrent_states[0].clone()
    for cache, layer, like, reason in [
        (transformers.DynamicCache(), 0, hidden, "no plain layer"),
        (used, 1, hidden, "no plain layer"),
        (recording, 0, hidden, "records past states"),
        (used, 0, hidden[:1], "another shape"),
        (used, 0, hidden.half(), "another shape, dtype"),
    ]:
        with pytest.raises(Unsupported, match=reason):
            stock_states.check_states(cache, layer, memory, len(like), like)
    assert_same_bits(used.layers[0].recurrent_states[0], before)
    assert not recording.has_previous_state(0)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("v3", {"kv_lora_rank": 48}, "kv_lora_rank 48"),
        ("v3", {"qk_rope_head_dim": 8}, "qk_rope_head_dim 8"),
        ("v3", {"qk_nope_head_dim": 20}, "keys' size 36"),
        ("v3", {"v_head_dim": 64}, "v_head_dim 64"),
        ("qwen3_5", {"linear_key_head_dim": 24}, "head sizes"),
        ("qwen3_5", {"linear_conv_kernel_dim": 9}, "9 wide"),
        ("qwen3_5", {"hidden_act": "gelu"}, "activation is gelu"),
    ],
)
def test_modules_that_the_ops_cannot_serve(family, settings, reason):
    with pytest.raises(Unsupported, match=reason):
        Pair(family, "cpu", **settings)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def test_a_decode_step_of_qwen3_5_is_three_of_our_ops(device):
    pair = Pair("qwen3_5_moe", device)
    projected, batch = pair.project(pair.tokens(2)), PagedPast(pair, 2).advance((1, 1))
    with Launches() as launches:
        pair.mixer(projected, batch)
    assert launches.names == ["ex::causal_conv1d", "ex::gated_delta_rule", "ex::fused_gated_linear"]


@pytest.mark.parametrize(("family", "packed"), [("v2", True), ("v3", False), ("qwen3_5", False), ("qwen3_next", False)])
@pytest.mark.parametrize("new", [1, 3], ids=["decode", "prefill"])
def test_a_call_can_be_captured(cuda, family, packed, new):
    if tier(cuda) == "portable" and new > 1 and family in ("v2", "v3"):
        pytest.skip("the portable tier reads a prefill's lengths on the host")
    pair = Pair(family, cuda)
    if packed:
        pair.pack("kv_b_proj", "int4")
    hidden, past = pair.tokens(2, 20 + new), PagedPast(pair, 2)
    pair.mixer(pair.project(hidden[:, :20].flatten(0, 1)), past.advance((20, 20)))
    last, stream = hidden[:, 20:].flatten(0, 1).to(cuda), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS and the derived tensors are set up outside the graph
        pair.mixer(pair.project(last), PagedPast(pair, 2).advance((new, new)))
    batch, graph = past.advance((new, new)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        out = pair.mixer(pair.project(last), batch)
    graph.replay()
    pair.check(out, pair.theirs(hidden)[:, 20:].flatten(0, 1))
