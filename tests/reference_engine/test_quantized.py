"""Quantised checkpoints, written here from each layout's definition, against the weights that they stand for."""

from functools import partial

import pytest
import torch

from tests.reference_engine import models
from tests.reference_engine.models import refused

FP8 = torch.float8_e4m3fn


def rounded(weight, rows, columns, largest, dtype):
    """The codes, a scale for each tile, and the weight that they stand for."""
    rows, columns = rows or len(weight), columns or weight.shape[1]
    scale = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)) / largest
    scale = scale.log2().ceil().exp2()  # so that the product is exact in any dtype
    each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    codes = (weight / each if dtype == FP8 else (weight / each).round()).to(dtype)
    return codes, scale, codes.float() * each


def fp8_blocks(weight):
    codes, scale, meant = rounded(weight, 16, 16, 448, FP8)
    return {"weight": codes, "weight_scale_inv": scale}, meant


def fp8_tensor(weight):
    codes, scale, meant = rounded(weight, None, None, 448, FP8)
    return {"weight": codes, "weight_scale": scale.flatten()}, meant


def fp8_channels(weight):
    codes, scale, meant = rounded(weight, 1, None, 448, FP8)
    return {"weight": codes, "weight_scale": scale}, meant


def int8_channels(weight):
    codes, scale, meant = rounded(weight, 1, None, 127, torch.int8)
    return {"weight": codes, "weight_scale": scale}, meant


def packed_groups(bits, weight):
    offset = 2 ** (bits - 1)
    codes, scale, meant = rounded(weight, 1, 16, offset - 1, torch.int64)
    packed = ((codes + offset).unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()
    return {"weight_packed": packed, "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}, meant


int4_groups, int8_groups = partial(packed_groups, 4), partial(packed_groups, 8)


def compressed(form, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, **weights}, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


LAYOUTS = {
    "fp8 blocks": (fp8_blocks, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
    "fp8 tensor": (fp8_tensor, compressed("float-quantized", type="float", strategy="tensor")),
    "fp8 channels": (fp8_channels, compressed("float-quantized", type="float", strategy="channel")),
    "int8": (int8_groups, compressed("pack-quantized", type="int", strategy="group", group_size=16)),
    "int4": (int4_groups, compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=16)),
}


def save(folder, source, quantise, config):
    """Returns the plain model that the checkpoint stands for."""
    model, saved = models.judge(source), {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            tensors, meant = quantise(weight)
            saved |= {name.removesuffix("weight") + key: value for key, value in tensors.items()}
            weight.copy_(meant)
        else:
            saved[name] = weight
    model.config.quantization_config = config
    model.save_pretrained(folder, state_dict=saved)
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_tokens_of_the_weights_that_it_stands_for(tmp_path, checkpoint, layout):
    quantise, config = LAYOUTS[layout]
    meant = save(tmp_path, checkpoint("llama"), quantise, config)
    llm = models.load(tmp_path, quantization=config["quant_method"], max_num_batched_tokens=8)
    models.assert_greedy_like(meant, llm, [11, 3], [8, 8])


@pytest.mark.parametrize(("quantise", "kind"), [(fp8_channels, "float"), (int8_channels, "int")])
def test_activations_that_are_quantised_by_token_give_transformers_tokens(tmp_path, checkpoint, quantise, kind):
    activations = {"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True}
    config = compressed(f"{kind}-quantized", activations, type=kind, strategy="channel")
    save(tmp_path, checkpoint("llama"), quantise, config)
    models.assert_greedy_like(models.judge(tmp_path), models.load(tmp_path), [11, 3], [8, 8])


def test_fp8_with_one_scale_for_a_tensor_is_refused(tmp_path, checkpoint):
    save(tmp_path, checkpoint("llama"), fp8_tensor, {"quant_method": "fp8", "activation_scheme": "dynamic"})
    with refused("quantised in a way that transformers would load without .*weight_scale"):
        models.load(tmp_path)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_method_outside_the_extra_is_refused_with_the_package_that_it_needs(tmp_path, checkpoint, method):
    save(tmp_path, checkpoint("llama"), int4_groups, {"quant_method": method, "bits": 4, "group_size": 16})
    with refused(f"{method} quantisation needs a missing package .*(gptqmodel|optimum)"):
        models.load(tmp_path, quantization=f"{method}_marlin")


def test_the_extra_is_named_where_it_is_missing(tmp_path, checkpoint, monkeypatch):
    save(tmp_path, checkpoint("llama"), *LAYOUTS["fp8 blocks"])
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.is_accelerate_available", lambda: False)
    with refused(r"attnlib\[quantized\]"):
        models.load(tmp_path)


def test_quantization_must_name_what_the_checkpoint_holds(tmp_path, checkpoint):
    with refused("quantization='fp8' is not supported .* not quantised"):
        models.load(checkpoint("llama"), quantization="fp8")
    save(tmp_path, checkpoint("llama"), *LAYOUTS["int4"])
    with refused("quantization='awq' is not supported .* quantised with compressed-tensors"):
        models.load(tmp_path, quantization="awq")
