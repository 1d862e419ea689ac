"""Packed layers behave as the modules that they stand in for."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from safetensors.torch import save

pytest.importorskip("transformers.models")

import ex_kernels
from ex_kernels.quant import FORMATS
from ex_kernels.transformers import load, load_int4, patch
from ex_kernels.transformers.layers.linear import QuantizedLinear
from support import assert_same_bits
from support.checkpoints import Checkpoint, assert_like_stock, logits
from support.model_logits import experts_of
from support.models import tiny_model

each_format = pytest.mark.parametrize("format", FORMATS)


def linear(format="int4", order=None):
    generator = torch.Generator().manual_seed(0)
    weight = ex_kernels.quantize(torch.randn(48, 64, generator=generator), format)
    return QuantizedLinear(weight, torch.randn(48, generator=generator), order)


@each_format
def test_copies_pickles_and_state(tmp_path, format):
    model = patch(tiny_model("gpt_oss"), quantize=format)
    answer = logits(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), answer)
        twin.model.norm.weight.data.neg_()
        twin.save_pretrained(tmp_path)
        assert torch.equal(logits(load(tmp_path)), -answer)
        for name, buffer in twin.named_buffers():
            buffer.mul_("rotary" in name)
        twin.load_state_dict(model.state_dict())
        assert torch.equal(logits(twin), answer)
    assert save(model.state_dict())


def test_a_model_is_saved_without_a_name_and_freed_without_the_collector(tmp_path):
    model = patch(tiny_model("mixtral"), quantize="fp8")
    copy.deepcopy(model).save_pretrained(tmp_path)
    load(tmp_path).save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    model = load(tmp_path)
    codes = weakref.ref(experts_of(model)[0].w13_codes)
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_another_dtype_keeps_float32_scales(device, format):
    layer = linear(format)
    before = layer.packed
    layer.to(device, torch.float16)
    assert (layer.weight.dtype, layer.weight.device, layer.bias.dtype) == (torch.float16, device, torch.float16)
    assert_same_bits(layer.dequantize(), before.dequantize().half())
    assert layer(torch.ones(2, 64, device=device).half()).dtype == torch.float16


def test_the_state_of_another_format_is_refused():
    for ours, theirs in (("int8", "fp8"), ("int4", "mxfp4"), ("nvfp4", "int4")):
        layer = linear(ours)
        with pytest.raises(RuntimeError, match=f"codes has format {theirs}, but the model's has {ours}"):
            layer.load_state_dict(linear(theirs).state_dict(), strict=False)
        assert torch.equal(layer.dequantize(), linear(ours).dequantize())


def test_code_that_reads_the_weight(caplog):
    layer, x = linear(order=torch.arange(64).flip(0)[None]), torch.linspace(-1, 1, 192).view(3, 64)
    assert (layer.weight.dtype, layer.weight.shape, layer.weight.device) == (torch.float32, (48, 64), x.device)
    assert not caplog.text
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(x @ layer.weight.T + layer.bias, layer(x))
    assert "unpacks a linear layer's weight" in caplog.text
    for write in ("w.data = x", "w.data += 1", "w[0] = 1", "w.zero_()"):
        with pytest.raises(RuntimeError, match="a packed weight cannot be changed"):
            exec(write, {"w": layer.weight, "x": x})


def test_gradients_pass_through_a_linear_layer():
    layer, x = linear(), torch.ones(1, 64, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], layer.dequantize().sum(0))


def test_a_model_whose_code_multiplies_by_a_linear_layers_weight():
    settings = {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32}
    stock = tiny_model("jamba", **settings, use_mamba_kernels=False)
    model = patch(copy.deepcopy(stock), quantize="int8")
    assert isinstance(model.model.layers[0].mamba.dt_proj, QuantizedLinear)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            stock.get_submodule(name).weight.data = module.dequantize()
    assert_like_stock(model, stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_state_of_load_int4_opens_in_either_loader(tmp_path, caplog, dtype):
    folder = Checkpoint(format="gptq", group_size=128, hidden_size=192).write(tmp_path)
    old = load_int4(folder, dtype=dtype)
    state = old.state_dict()
    assert "model.layers.0.self_attn.q_proj.weight" in state
    for name in [name for name in state if name.endswith(("w13_scales", "w13_zeros"))]:
        state[name] = state[name][:, [0, 0, 1]]  # release 0.1 held these in groups of 64
    for loader in (load_int4, load):
        model = loader(folder, dtype=dtype)
        experts_of(model)[0].w13_codes.zero_()
        model.load_state_dict(state)
        assert_like_stock(model, old)
    assert isinstance(model.model.layers[0].self_attn.q_proj, QuantizedLinear) and "unpacks" not in caplog.text
    state["model.layers.0.self_attn.q_proj.weight"].neg_()
    model.load_state_dict(state)
    assert_like_stock(model, old)
    assert "unpacks the linear layers" in caplog.text


def test_experts_that_release_0_1_pickled():
    experts = experts_of(patch(tiny_model("mixtral"), int4=True, group_size=32))[0]
    old = copy.deepcopy(experts)
    for name in ("formats", "dtype", "w13_global_scales", "w2_global_scales", "w13_order"):
        delattr(old, name)
    path = b"layers.experts\nQuantizedExperts", b"int4_experts\nInt4Experts"
    restored = pickle.loads(pickle.dumps(old, protocol=2).replace(*path))
    arguments = torch.ones(1, 128), torch.tensor([[0, 5]]), torch.tensor([[0.7, 0.3]])
    assert torch.equal(restored(*arguments), experts(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("order", [None, 1, lambda key: sum(key.encode())], ids=["plain", "shared", "split"])
def test_packed_layers_compile_to_one_graph(tmp_path, order):
    layer = load(Checkpoint(format="gptq", order_seed=order).write(tmp_path), dtype="float32").model.layers[0]

    def run(x):
        return layer.self_attn.q_proj(layer.mlp.experts(x, torch.tensor([[0, 5], [5, 2]]), x[:, :2]))

    x = torch.linspace(-1, 1, 256).view(2, 128)
    with torch.no_grad():
        assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))
