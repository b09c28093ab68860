"""The static forward pass against the stock model run on each clip alone."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import Wav2Vec2ForSequenceClassification

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.clips import ClipReader
from gaudi_audio.kernels.positional import convolve_by_product, spectral_positions
from gaudi_audio.models import selfcheck, wav2vec2
from gaudi_audio.models.heads import StaticLogits
from gaudi_core.data.rows import Row
from gaudi_core.kernels import attention as kernels
from gaudi_core.training.task import StepSeed
from tests.support import CLOSE, DROPOUTS, FAMILIES, tiny_config

pytestmark = pytest.mark.model

SAMPLES = (400, 5_000, 719, 57_601, 3_200)  # more than the encoder takes in one piece on a CPU
READER = ClipReader(16_000, normalizes=False, min_samples=400, max_samples=320_000)
VARIANTS = FAMILIES | {
    "weighted-sum": FAMILIES["group-norm"] | {"use_weighted_layer_sum": True, "conv_bias": True},
    "weighted-sum-adapters": FAMILIES["layer-norm"] | {"use_weighted_layer_sum": True, "adapter_attn_dim": 4},
}


def make_model(**changes):
    torch.manual_seed(0)
    config = tiny_config(num_labels=3, initializer_range=0.2, **dict.fromkeys(DROPOUTS, 0.0) | changes)
    model = Wav2Vec2ForSequenceClassification(config).eval()
    with torch.no_grad():  # norms start at 1 and 0, which would hide a wrong use of them
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) if weight.dim() == 1 else 0
    return model


def make_batch(config, spare=0, visit=None, static=True, varlen=False):
    rng = np.random.default_rng(0)
    waveforms = [(rng.standard_normal(size) * rng.uniform(0.2, 3) + 0.5).astype("float32") for size in SAMPLES]
    cells = [{"array": waveform, "sampling_rate": 16_000} for waveform in waveforms]
    clips, _ = READER.scan([Row("clip", cell.copy, "") for cell in cells])
    audio, rows = (
        PackedInputs(clips, READER, config, lambda: static, spare != 3, lambda: not static, varlen),
        range(len(clips)),
    )
    inputs = audio.collate(rows, tuple(size + spare * static for size in audio.needs(rows)), visit).inputs
    return [torch.from_numpy(waveform)[None] for waveform in waveforms], inputs, audio.lengths


def with_gradients(model, logits):
    logits = logits[: len(SAMPLES)].float()
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 2, 1, 0]))
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return {"logits": logits, **dict(zip(names, gradients, strict=True))}


@pytest.mark.parametrize("spare", [0, 3, 4])  # 3 is laid out for a card, and the others for a CPU
@pytest.mark.parametrize("attention", [kernels.plain_attention, kernels.torch_attention])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_are_stocks(variant, attention, spare):
    model = make_model(**VARIANTS[variant])
    waveforms, inputs, _ = make_batch(model.config, spare, static=spare > 0)
    ours = with_gradients(model, StaticLogits(model, attention, torch.float32).eval()(inputs))
    stock = with_gradients(model, torch.cat([model(waveform).logits for waveform in waveforms]))
    assert stock["wav2vec2.feature_extractor.conv_layers.0.layer_norm.weight"].abs().max() > 1e-3
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])


@pytest.mark.parametrize("varlen", [False, True])
def test_several_grids_and_runs_end_to_end_give_stocks_result(small_grids, varlen_on_a_cpu, varlen):
    model, attention = make_model(), Mock(wraps=kernels.plain_attention)
    waveforms, inputs, _ = make_batch(model.config, spare=3, varlen=varlen)
    ours = with_gradients(model, StaticLogits(model, attention, torch.float32).eval()(inputs))
    assert len(inputs["grids"]) > 1
    assert attention.call_count == len(inputs["grids"]) * model.config.num_hidden_layers * (not varlen)
    stock = with_gradients(model, torch.cat([model(waveform).logits for waveform in waveforms]))
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])


@pytest.mark.parametrize(("scores_per_call", "calls"), [(0, len(SAMPLES)), (10**6, 1)])
def test_clips_attend_alone_or_on_one_grid_to_the_same_result(monkeypatch, scores_per_call, calls):
    monkeypatch.setattr("gaudi_audio.data.batches.SCORES_PER_CALL", scores_per_call)
    model, attention = make_model(), Mock(wraps=kernels.cpu_attention)
    waveforms, inputs, _ = make_batch(model.config, static=False)
    ours = with_gradients(model, StaticLogits(model, attention, torch.float32).eval()(inputs))
    assert attention.call_count == calls * model.config.num_hidden_layers
    stock = with_gradients(model, torch.cat([model(waveform).logits for waveform in waveforms]))
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_stays_near_stock(family, static):
    model = make_model(**FAMILIES[family])
    waveforms, inputs, _ = make_batch(model.config, spare=2, static=static)
    with torch.autocast("cpu", torch.bfloat16):
        logits = StaticLogits(model, kernels.cpu_attention, torch.bfloat16).eval()(inputs)
    assert logits.dtype == torch.bfloat16
    stock = torch.cat([model(waveform).logits for waveform in waveforms])
    torch.testing.assert_close(with_gradients(model, logits)["logits"], stock, **CLOSE[torch.bfloat16])


@pytest.mark.parametrize("attention", [kernels.plain_attention, kernels.torch_attention, kernels.cpu_attention])
@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("shared_by", ["bias", "frames"])
def test_what_all_keys_share_does_not_drown_them_in_bf16(shared_by, static, attention):
    model = make_model()
    _, inputs, lengths = make_batch(model.config, spare=2, static=static)
    layer = model.wav2vec2.encoder.layers[0]
    hidden = torch.randn(len(inputs["token_cell"]), model.config.hidden_size)
    with torch.no_grad():
        if shared_by == "bias":
            layer.attention.k_proj.bias += 500
        else:  # a large channel that only the keys read, with another value in each clip
            hidden[: sum(lengths), 0] += 500 * torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
            layer.attention.q_proj.weight[:, 0] = layer.attention.v_proj.weight[:, 0] = 0
    expected = torch.cat([layer.attention(clip[None])[0][0] for clip in hidden[: sum(lengths)].split(lengths)])
    clips = wav2vec2.Clips.of(inputs, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        found = wav2vec2.Block(layer, False, attention, torch.bfloat16)._attend(hidden, clips)
    torch.testing.assert_close(found[: sum(lengths)].float(), expected, **CLOSE[torch.bfloat16])


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_masks_and_dropped_layers_are_stocks(family, static):
    masking = {"mask_time_prob": 0.3, "mask_feature_prob": 0.2, "layerdrop": 0.5, "num_hidden_layers": 4}
    model = make_model(**FAMILIES[family], **masking)
    waveforms, inputs, lengths = make_batch(model.config, spare=2, visit=StepSeed(0, 0, 1), static=static)
    gates = [bool(gate) for gate in inputs["layer_gates"]]
    assert set(gates) == {True, False}
    assert inputs["time_mask"].any()
    assert inputs["feature_mask"].any()
    ours = with_gradients(model, StaticLogits(model, kernels.plain_attention, torch.float32).train()(inputs))

    def stock_logits(waveform, time_mask, feature_mask):
        backbone, layers = model.eval().wav2vec2, model.wav2vec2.encoder.layers
        backbone.encoder.layers = torch.nn.ModuleList(layer for layer, gate in zip(layers, gates, strict=True) if gate)
        with backbone.encoder.register_forward_pre_hook(lambda _, args: args[0].masked_fill(feature_mask, 0)):
            logits = model(waveform, mask_time_indices=time_mask[None]).logits
        backbone.encoder.layers = layers
        return logits

    masks = (inputs[name][: sum(lengths)].split(lengths) for name in ("time_mask", "feature_mask"))
    stock = with_gradients(model, torch.cat(list(map(stock_logits, waveforms, *masks))))
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])


def test_recomputed_blocks_draw_the_same_dropout():
    model = make_model(**dict.fromkeys(DROPOUTS, 0.2))
    _, inputs, _ = make_batch(model.config)

    def run(recompute, seed):
        torch.manual_seed(seed)
        return with_gradients(
            model, StaticLogits(model, kernels.cpu_attention, torch.float32, recompute).train()(inputs)
        )

    torch.testing.assert_close(run(True, 1), run(False, 1), **CLOSE[torch.float32])
    assert not torch.allclose(run(False, 1)["logits"], run(False, 2)["logits"])


@pytest.mark.parametrize("name", DROPOUTS)
def test_each_dropout_acts_in_training_only(name):
    model = make_model(**{name: 0.5})
    _, inputs, _ = make_batch(model.config)
    static = StaticLogits(model, kernels.cpu_attention, torch.float32)
    assert torch.equal(static.eval()(inputs), static(inputs))
    assert not torch.allclose(static.train()(inputs), static(inputs))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_self_check_passes_and_leaves_the_generator_alone(variant):
    before = torch.get_rng_state()
    assert selfcheck.check_static_forward(tiny_config(**VARIANTS[variant]), StaticLogits) is None
    assert torch.equal(torch.get_rng_state(), before)


def test_a_wrong_forward_pass_falls_back_out_loud(classify, monkeypatch, capsys):
    monkeypatch.setattr(wav2vec2, "masked_score", lambda _: 0.0)
    output = classify("--do_train", "--max_steps=2")
    assert output.run["kernels"]["forward"] == "stock"
    assert "self-check" in output.run["fallbacks"][0]["reason"]
    assert "Using the stock model" in capsys.readouterr().err


@pytest.mark.parametrize("taps", [7, 19, 128])
def test_a_cards_convolution_leaves_out_only_taps_that_meet_zeros(small_grids, taps):
    model = make_model(num_conv_pos_embeddings=taps)
    waveforms, inputs, _ = make_batch(model.config, spare=3)
    ours = with_gradients(model, StaticLogits(model, kernels.plain_attention, torch.float32).eval()(inputs))
    stock = with_gradients(model, torch.cat([model(waveform).logits for waveform in waveforms]))
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_encoder_takes_norms_that_peft_has_wrapped(family):
    model = make_model(**FAMILIES[family])
    inject_adapter_in_model(LoraConfig(target_modules=["q_proj"], modules_to_save=["layer_norm"]), model)
    waveforms, inputs, _ = make_batch(model.config, spare=3)
    ours = StaticLogits(model, kernels.plain_attention, torch.float32).eval()(inputs)[: len(SAMPLES)]
    stock = torch.cat([model(waveform).logits for waveform in waveforms])
    trained = [each for name, each in model.named_parameters() if "conv_layers" in name and each.requires_grad]
    found, expected = ((each, torch.autograd.grad(each.sum(), trained)) for each in (ours, stock))
    torch.testing.assert_close(found, expected, **CLOSE[torch.float32])


@pytest.mark.parametrize("taps", [1, 7, 8, 128])
@pytest.mark.parametrize("lengths", [(1,), (16, 9), (17, 48), (300, 1, 129, 40)])
def test_the_spectral_convolution_is_the_stock_one(taps, lengths):
    stock = make_model(num_conv_pos_embeddings=taps).wav2vec2.encoder.pos_conv_embed
    packed, upstream = torch.randn(2, sum(lengths), 32).unbind()
    packed.requires_grad_()

    def results(output):
        return output, torch.autograd.grad(output, [packed, *stock.parameters()], upstream / len(packed) ** 0.5)

    expected = torch.cat([stock(clip[None])[0] for clip in packed.split(lengths)])
    first = torch.tensor(np.repeat(np.cumsum(lengths) - lengths, lengths))
    layout = first, [(len(lengths), max(lengths))]
    expected, found = results(expected), results(spectral_positions(stock, packed, *layout, torch.float32))
    torch.testing.assert_close(found, expected, **CLOSE[torch.float32])
    output, gradients = results(spectral_positions(stock, packed, *layout, torch.bfloat16).float())
    for narrow, wide in zip((output, *gradients), (expected[0], *expected[1]), strict=True):
        torch.testing.assert_close(narrow, wide, **CLOSE[torch.bfloat16])
        if wide.numel() > 1:  # a single tap's gain has one gradient, a sum that may cancel
            assert (narrow - wide).norm() < CLOSE[torch.bfloat16]["rtol"] * wide.norm()


@pytest.mark.parametrize("taps", [5, 19, 32, 128])
def test_the_positional_product_is_the_convolution_of_each_row(taps):
    torch.manual_seed(0)
    sizes, leaves = [(1, 70), (3, 4)], (torch.randn(82, 12).requires_grad_(), torch.randn(12, 4, taps).requires_grad_())
    rows = leaves[0].double().split([70, 4, 4, 4])
    alone = [torch.conv1d(row.t(), leaves[1].double(), padding=taps // 2, groups=3).t()[: len(row)] for row in rows]
    upstream = torch.randn(82, 12)
    found, wanted = (
        (each.float(), *torch.autograd.grad(each.float(), leaves, upstream))
        for each in (convolve_by_product(leaves[0].double(), sizes, leaves[1]), torch.cat(alone))
    )
    torch.testing.assert_close(found, wanted, **CLOSE[torch.float32])
