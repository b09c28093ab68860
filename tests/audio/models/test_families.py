"""Each family's forward pass, on a batch with padding, against the stock model on each clip alone."""

import copy
import operator

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.frames import least_samples, output_frames
from gaudi_audio.data.padded import PaddedInputs
from gaudi_audio.kernels.norms import norm_inside
from gaudi_audio.models import fitting, selfcheck, wav2vec2
from gaudi_audio.models.heads import StaticFrameLogits, StaticLogits
from gaudi_audio.models.stock import StockLogits
from gaudi_audio.models.task import make_reader
from gaudi_core.kernels.attention import plain_attention
from gaudi_core.training.task import StepSeed
from tests.audio_families import STATIC, STOCK, commands, family_extractor, family_model
from tests.support import CLOSE, DROPOUTS, thorough

pytestmark = pytest.mark.model

STATIC_HEADS = {"classify": StaticLogits, "asr": StaticFrameLogits}
# Odd and even numbers of frames, and of w2v-BERT's half frames.
WAVEFORMS = [
    np.random.default_rng(size).normal(0.1, 0.3, size).astype("float32") for size in (2_500, 11_000, 2_700, 900)
]
NO_DROPOUT = dict.fromkeys([*DROPOUTS, "final_dropout", "conformer_conv_dropout"], 0.0)
ROWS = range(len(WAVEFORMS))


def cases(families):
    """The CTC head shows every frame, so the other is a variation wherever there are both."""
    return [
        (family, command) if command == commands(family)[-1] else thorough(family, command)
        for family in families
        for command in commands(family)
    ]


def alone(family, waveform):
    return family_extractor(family)(waveform, sampling_rate=16_000, return_tensors="pt")


def collate(audio, spare=2, visit=None):
    return audio.collate(ROWS, tuple(size + spare for size in audio.needs(ROWS)), visit).inputs


def clips_and_reader(model, family):
    return selfcheck.clips_of(WAVEFORMS, 16_000), make_reader(model.config, family_extractor(family))


def packed(model, family, static=True, visit=None):
    audio = PackedInputs(*clips_and_reader(model, family), model.config, lambda: static, on_cpu=not static)
    return collate(audio, 2 * static, visit)


def fitted(model, family, visit=None):
    """Of a copy, so that `model` stays stock."""
    logits = StockLogits(copy.deepcopy(model))
    audio = PaddedInputs(*clips_and_reader(model, family), model.config, family_extractor(family), logits.work)
    return logits, collate(audio, visit=visit)


def results(model, logits, like):
    real = torch.cat([found[: len(wanted)].flatten() for found, wanted in zip(logits, like, strict=False)])
    loss = real @ torch.randn(len(real), generator=torch.Generator().manual_seed(0)) / len(real)
    names, weights = zip(*((name, each) for name, each in model.named_parameters() if each.requires_grad), strict=True)
    return {"logits": real, **dict(zip(names, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True))}


def assert_stocks(family, stock, model, logits):
    expected = [stock(**alone(family, waveform)).logits[0] for waveform in WAVEFORMS]
    ours = results(model, logits, expected)
    torch.testing.assert_close(ours, results(stock, expected, expected), **CLOSE[torch.float32])
    return ours


@pytest.mark.parametrize("static", [True, thorough(False)])
@pytest.mark.parametrize(("family", "command"), cases(STATIC))
def test_the_static_pass_is_stocks(small_grids, family, command, static):
    model, head = family_model(family, command), STATIC_HEADS[command]
    assert head.suits(model)
    assert selfcheck.check_static_forward(model.config, head) is None
    assert_stocks(
        family, model, model, head(model, plain_attention, torch.float32).eval()(packed(model, family, static))
    )


@pytest.mark.parametrize("scores_per_call", [0, 10**6])
def test_wavlms_bias_and_the_sum_of_its_layers_on_exact_shapes(monkeypatch, scores_per_call):
    monkeypatch.setattr("gaudi_audio.data.batches.SCORES_PER_CALL", scores_per_call)
    model = family_model("wavlm-large", "classify", use_weighted_layer_sum=True)
    logits = StaticLogits(model, plain_attention, torch.float32).eval()(packed(model, "wavlm", static=False))
    ours = assert_stocks("wavlm", model, model, logits)
    assert ours["wavlm.encoder.layers.0.attention.rel_attn_embed.weight"].abs().max() > 1e-4


@pytest.mark.parametrize("command", STATIC_HEADS)
def test_adapters_on_every_linear_layer_get_pefts_gradients(command):
    model = family_model("hubert", command)
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=linear, init_lora_weights=False), model)
    stock = copy.deepcopy(model)
    logits = STATIC_HEADS[command](model, plain_attention, torch.float32).eval()(packed(model, "hubert"))
    ours = assert_stocks("hubert", stock, model, logits)
    assert len(ours) == 1 + 2 * len(linear)
    assert all(each.abs().max() > 1e-6 for each in ours.values())


def test_on_a_card_only_plain_queries_and_values_are_joined():
    model = family_model("hubert", "asr")
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["v_proj"]), model)
    attention = model.hubert.encoder.layers[0].attention.to("meta")
    clips = wav2vec2.Clips.of(packed(model, "hubert"), torch.float32)
    _, values = wav2vec2._queries_and_values(attention, torch.empty(5, 32, device="meta"), clips)
    assert torch.autograd.grad(values.sum(), attention.v_proj.lora_A.default.weight)[0].shape == (2, 32)


def test_the_bias_under_an_adapter_does_not_drown_the_keys_in_bf16():
    model = family_model("hubert", "asr")
    with torch.no_grad():
        model.hubert.encoder.layers[0].attention.k_proj.bias += 500
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["k_proj"]), model)
    expected = model(**alone("hubert", WAVEFORMS[1])).logits[0]
    with torch.autocast("cpu", torch.bfloat16):
        logits = StaticFrameLogits(model, plain_attention, torch.bfloat16).eval()(packed(model, "hubert"))
    torch.testing.assert_close(logits[1, : len(expected)].float(), expected, **CLOSE[torch.bfloat16])


@pytest.mark.parametrize(("family", "command"), cases(STOCK))
def test_the_fitted_pass_is_stocks(family, command):
    model = family_model(family, command)
    assert not STATIC_HEADS[command].suits(model)
    logits, inputs = fitted(model, family)
    assert_stocks(family, model, logits.network, logits(inputs))
    assert logits.network.state_dict().keys() == model.state_dict().keys()
    if fitting.descends_from_wav2vec2(model):
        assert selfcheck.check_fitted_forward(type(model), model.config, family_extractor(family)) is None


@pytest.mark.parametrize("family", [each if each == "sew" else thorough(each) for each in STOCK])
def test_the_fitted_pass_traces_as_one_graph_that_indexes_by_no_mask(family):
    model = family_model(family, commands(family)[0], layerdrop=0.5, use_weighted_layer_sum=True, **NO_DROPOUT)
    logits, inputs = fitted(model, family, StepSeed(0, 0, 1))
    logits.network.set_attn_implementation("eager")
    targets = []

    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    outputs = []
    for forward in (logits.train().forward, torch.compile(logits.forward, backend=backend, fullgraph=True)):
        outputs.append(forward(inputs))
    assert targets
    assert operator.setitem not in targets
    torch.testing.assert_close(*outputs, **CLOSE[torch.float32])


def test_the_self_check_sees_padding_that_leaks(monkeypatch):
    monkeypatch.setattr(fitting, "_on_own_frames", lambda _, forward, current, hidden: forward(hidden))
    model = family_model("conformer", "asr")
    assert "is off by" in selfcheck.check_fitted_forward(type(model), model.config, None)


@pytest.mark.parametrize("family", ["w2v-bert", "sew"])
def test_the_hosts_masks_and_gates_act_as_stocks_own(family):
    model = family_model(family, "asr", mask_time_prob=0.3, mask_feature_prob=0.2, layerdrop=0.5, num_hidden_layers=4)
    logits, inputs = fitted(model, family, StepSeed(0, 0, 1))
    assert set(inputs["layer_gates"].tolist()) == {True, False}
    assert inputs["time_mask"].any()
    assert inputs["feature_mask"].any()
    encoder, expected = model.base_model.encoder, []
    encoder.layers = torch.nn.ModuleList(
        each for each, gate in zip(encoder.layers, inputs["layer_gates"], strict=True) if gate
    )
    for row, waveform in enumerate(WAVEFORMS):
        with encoder.register_forward_pre_hook(
            lambda _, args, row=row: args[0].masked_fill(inputs["feature_mask"][row], 0)
        ):
            time_mask = inputs["time_mask"][row][inputs["inside"][0][row]]
            expected.append(model(**alone(family, waveform), mask_time_indices=time_mask[None]).logits[0])
    ours, stock = results(logits.network, logits(inputs), expected), results(model, expected, expected)
    for name in ("logits", f"{model.base_model_prefix}.masked_spec_embed", "lm_head.weight"):
        torch.testing.assert_close(ours[name], stock[name], **CLOSE[torch.float32])


def test_a_batch_norm_in_training_sees_the_clips_frames_alone():
    torch.manual_seed(0)
    stock = torch.nn.BatchNorm1d(3)
    torch.nn.init.normal_(stock.weight), torch.nn.init.normal_(stock.bias)
    ours, hidden = copy.deepcopy(stock), torch.randn(3, 3, 7, requires_grad=True)
    inside = torch.arange(7) < torch.tensor([[7], [2], [0]])
    found, expected = norm_inside(ours, hidden, inside).mT[inside], stock(hidden.mT[inside])
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        (found, ours.state_dict(), torch.autograd.grad(found, [hidden, *ours.parameters()], upstream)),
        (expected, stock.state_dict(), torch.autograd.grad(expected, [hidden, *stock.parameters()], upstream)),
        **CLOSE[torch.float32],
    )


@pytest.mark.parametrize("family", ["w2v-bert", "w2v-bert-adapter"])
def test_frames_are_those_that_the_stock_loss_counts(family):
    model, extractor = family_model(family, "asr"), family_extractor(family)
    frames = output_frames(model, extractor).frames
    assert least_samples(model.config, extractor) == 560
    for samples in (560, 879, 880, 1_839, 1_840, 16_001, 50_000):
        kept = alone(family, np.zeros(samples, "float32"))["attention_mask"].sum()
        assert frames(samples) == model._get_feat_extract_output_lengths(kept)
