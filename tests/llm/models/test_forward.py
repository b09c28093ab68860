"""The packed forward pass and its kernels against the stock model run on each example alone."""

import copy
from functools import cache

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gaudi_core.kernels.attention import cpu_attention, plain_attention
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.loss import Head, summed_scores, token_losses
from gaudi_core.kernels.recompute import recompute_inside_hooks
from gaudi_llm.data.batches import PackedExamples, PaddedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.kernels import fp8
from gaudi_llm.kernels.pointwise import cpu_norm, plain_norm, torch_norm
from gaudi_llm.models.decoding import CachedDecoder
from gaudi_llm.models.packed import PackedDecoder
from gaudi_llm.models.scoring import PackedScores
from gaudi_llm.models.selfcheck import examine
from gaudi_llm.models.swaps import Kernels
from tests.llamas import VOCABULARY, make_llama
from tests.support import CLOSE

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
pytestmark += [pytest.mark.usefixtures("small_grids", "varlen_on_a_cpu")]

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "grouped and tied": ({}, {}),
    "own head and biases": (
        {"num_key_value_heads": 4, "tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
        {"use_rslora": True},
    ),
    "llama 3": ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}, "head_dim": 16}, {}),
    "adapted ends": ({}, {"target_modules": ["lm_head", "embed_tokens", "v_proj"]}),
    "dora": ({}, {"use_dora": True}),
    "lora bias": ({"attention_bias": True, "mlp_bias": True}, {"lora_bias": True}),
}
LAYOUTS = {
    "exact": lambda examples: PackedExamples(examples, 1, share_prefixes=True),
    "grid": lambda examples: PackedExamples(examples, 8, share_prefixes=True),
    "unshared": lambda examples: PackedExamples(examples, 1, share_prefixes=False),
    "padded": PaddedExamples,
    "varlen": lambda examples: PackedExamples(examples, 8, share_prefixes=True, varlen=True),
}


def make_examples():
    """Among them a repeat, a row that is another's start, and rows that part at different places."""
    first, second = np.random.default_rng(0).integers(0, VOCABULARY, (2, 40), np.int32)
    rows = [first, second[:7], np.append(first[:11], second[:9]), first[:5], second[:7], np.append(first[:20], 3)]
    return [Example(ids.astype(np.int32), np.arange(len(ids)) > index % 4) for index, ids in enumerate(rows)]


def adapted(changes=(), options=()):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS, "init_lora_weights": False}
    config = peft.LoraConfig(**defaults | dict(options))
    return peft.inject_adapter_in_model(config, make_llama(**dict(changes))).eval()


def collate(examples, layout="grid"):
    data, rows = LAYOUTS[layout](examples), range(len(examples))
    return data.collate(rows, tuple(size + 3 * (layout != "exact") for size in data.needs(rows)), None)


@cache
def llama_anatomy():
    return examine(make_llama(), 64)


def static(model, recompute=False, **kernels):
    """Over a copy that shares the weights, so that `model` keeps its own forward pass."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    packed = PackedDecoder(twin, llama_anatomy(), Kernels(**kernels), 64)
    for block in twin.model.layers if recompute else ():
        recompute_inside_hooks(block)
    return PackedScores(packed, rows_per_chunk=16).train(model.training)


def scored_states(scores, batch):
    return scores.states(scores.hidden(batch.inputs), batch.inputs)


def with_gradients(model, loss, count):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss / count, list(weights.values()))
    return {"loss": loss / count, **dict(zip(weights, gradients, strict=True))}


def stock_results(model, examples):
    logits = torch.cat([model(torch.tensor(ids[None]).long()).logits[0, :-1][scored[1:]] for ids, scored in examples])
    targets = torch.tensor(np.concatenate([ids[scored] for ids, scored in examples])).long()
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    return logits, with_gradients(model, loss, len(targets))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_adapter_gradients_are_stocks(variant, layout):
    model, examples = adapted(*VARIANTS[variant]), make_examples()
    norm = {"exact": cpu_norm, "padded": torch_norm}.get(layout, plain_norm)
    scores = static(model, attention=plain_attention if norm is plain_norm else cpu_attention, norm=norm)
    batch = collate(examples, layout)
    logits, expected = stock_results(model, examples)
    assert all(each.abs().max() > 1e-4 for each in expected.values())
    found = model.lm_head(scored_states(scores, batch))[: batch.count]
    torch.testing.assert_close(found, logits, rtol=1e-4, atol=1e-4)  # they reach 10
    found = with_gradients(model, scores(batch.inputs)["loss"], batch.count)
    torch.testing.assert_close(found, expected, **CLOSE[torch.float32])


def test_rows_of_like_length_share_a_grid_to_the_same_result(small_grids):
    model, examples = adapted(), make_examples()
    batch = collate(examples, "exact")
    assert batch.inputs["grids"] == ((1, 40), (2, 21), (3, 7))
    found = with_gradients(model, static(model, attention=cpu_attention)(batch.inputs)["loss"], batch.count)
    torch.testing.assert_close(found, stock_results(model, examples)[1], **CLOSE[torch.float32])


def test_bf16_stays_near_stock_and_the_adapters_get_fp32_gradients():
    model, examples = adapted({"initializer_range": 0.05}), make_examples()
    expected, batch = stock_results(model, examples)[1], collate(examples, "exact")
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    scores = static(model, attention=cpu_attention, norm=cpu_norm, dtype=torch.bfloat16, adapter_dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        loss = scores(batch.inputs)["loss"]
    found = with_gradients(model, loss, batch.count)
    for name, tensor in expected.items():
        assert found[name].dtype == torch.float32
        assert (found[name] - tensor).norm() < CLOSE[torch.bfloat16]["rtol"] * tensor.norm(), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_changing_one_example_leaves_its_neighbours_alone(layout):
    scores, examples = static(adapted()), make_examples()
    counts = [int(example.scored.sum()) for example in examples]
    before = scored_states(scores, collate(examples, layout))[: sum(counts)].split(counts)
    examples[2] = examples[2]._replace(ids=np.roll(examples[2].ids, 1))
    after = scored_states(scores, collate(examples, layout))[: sum(counts)].split(counts)
    same = [torch.allclose(*pair, **CLOSE[torch.float32]) for pair in zip(before, after, strict=True)]
    assert same == [True, True, False, True, True, True]


@given(st.lists(st.lists(st.sampled_from([1, 2, 257]), min_size=2, max_size=6), min_size=1, max_size=6))
def test_each_distinct_beginning_is_computed_once(rows):
    batch = collate([Example(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in rows])
    beginnings = {tuple(ids[:end]) for ids in rows for end in range(1, len(ids) + 1)}
    assert batch.tokens - batch.shared_tokens == len(beginnings) == batch.positions - 3
    in_grids = [row for grid in Grids.of(batch.inputs).cut(batch.inputs["cell_token"]) for row in grid]
    for ids, places in zip(sorted(rows, key=len, reverse=True), in_grids, strict=False):
        assert batch.inputs["ids"][places[: len(ids)]].tolist() == ids
        assert batch.inputs["positions"][places[: len(ids)]].tolist() == list(range(len(ids)))


def test_dropouts_act_in_training_only_and_a_recomputed_block_draws_the_same():
    batch = collate(make_examples())

    def results(model, recompute=False):
        torch.manual_seed(1)
        return with_gradients(model, static(model, recompute)(batch.inputs)["loss"], batch.count)

    quiet = results(adapted().train())
    for model in (adapted({"attention_dropout": 0.3}), adapted(options={"lora_dropout": 0.3})):
        torch.testing.assert_close(results(model), quiet)
        assert abs(results(model.train())["loss"] - quiet["loss"]) > 1e-3
        torch.testing.assert_close(results(model, recompute=True), results(model), rtol=0, atol=0)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_only_one_chunks_logits_exist_and_none_is_kept(targets, trains):
    model, batch, rows, kept = adapted(options={"target_modules": targets}), collate(make_examples()), set(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,) and not func.is_view:
                rows.add(result.numel() // VOCABULARY)
            return result

    def keep(tensor):
        kept.append(tensor.shape)
        return tensor

    with Watch(), torch.set_grad_enabled(trains), torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each):
        loss = static(model)(batch.inputs)["loss"]
        if trains:
            loss.backward()
    assert max(rows) == 16 < batch.count
    assert (16, VOCABULARY) not in kept


def test_a_disabled_adapter_leaves_the_base_model():
    model, batch = adapted(), collate(make_examples())
    scores = static(model)
    for layer in scores.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.enable_adapters(False)
    torch.testing.assert_close(scored_states(scores, batch), scored_states(static(make_llama()), batch))


@pytest.mark.parametrize("trained", [(), ("weight",), ("weight", "bias")])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.3, None), (1.7, 2.0)])
def test_each_form_of_the_loss_is_its_twin(trained, scale, cap):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 20), (3 * torch.randn(11, 8)).requires_grad_()
    targets, is_scored, upstream = torch.randint(20, (11,)), torch.arange(11) % 4 > 0, torch.randn(11)
    for name, weight in layer.named_parameters():
        weight.requires_grad = name in trained
    leaves, head = [hidden, *(getattr(layer, name) for name in trained)], Head(layer, scale, cap)
    logits = layer(hidden) * scale
    plain = torch.nn.functional.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="none")
    for found, expected in [
        (summed_scores(head, hidden, targets, is_scored, 4)["loss"] * 0.7, plain[is_scored].sum() * 0.7),
        (token_losses(head, hidden, targets, 4) @ upstream, plain @ upstream),
    ]:
        results = [(each, torch.autograd.grad(each, leaves, retain_graph=True)) for each in (found, expected)]
        torch.testing.assert_close(*results, **CLOSE[torch.float32])


def test_neftune_moves_each_row_by_its_own_length_and_only_in_training():
    scores, examples, seen = static(adapted()), make_examples(), []
    scores.neftune_alpha, data = 5.0, PackedExamples(examples, 1, share_prefixes=False, details=True)
    inputs = data.collate(range(6), data.needs(range(6)), None).inputs
    scores.packed.decoder.layers[0].register_forward_pre_hook(lambda _, given: seen.append(given[0][0]))
    scores.eval()(inputs), scores.train()(inputs)
    torch.testing.assert_close(seen[0], scores.packed.embedding(inputs["ids"]))
    rows = (seen[1] - seen[0]).tensor_split((inputs["positions"] == 0).nonzero()[1:, 0])
    assert sorted(map(len, rows)) == sorted(data.lengths)
    for noise in rows:
        unit = noise * noise.numel() ** 0.5 / 5
        assert (unit.min().item(), unit.max().item()) == pytest.approx((-0.97, 0.97), abs=0.0301)


def test_the_cache_gives_stocks_logits_also_after_a_longer_text():
    model = adapted(*VARIANTS["llama 3"])
    cached = CachedDecoder(static(model, attention=cpu_attention).packed).eval()

    @torch.no_grad()
    def step(ids, start, last):
        return cached(cached.inputs([0], [ids.tolist()], [start], last).inputs)["logits"][0]

    for length in (30, 12):
        ids = torch.randint(VOCABULARY, (length,))
        found = [step(torch.nn.functional.pad(ids[:5], (0, 3)), 0, 4)]
        found += [step(ids[index, None], index, 0) for index in range(5, length)]
        torch.testing.assert_close(torch.stack(found), model(ids[None]).logits[0, 4:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trains_weight", [False, True])
def test_the_cpus_norm_is_its_twin(dtype, trains_weight):
    torch.manual_seed(0)
    hidden = (torch.randn(4, 48) * torch.tensor([[0], [0.3], [1], [1000]])).to(dtype).requires_grad_()
    weight, upstream = torch.randn(48, dtype=dtype, requires_grad=trains_weight), torch.randn(4, 48, dtype=dtype)

    def results(norm):
        output = norm(hidden, weight, 0.1)
        return output, torch.autograd.grad(output, [hidden, weight][: 1 + trains_weight], upstream)

    torch.testing.assert_close(results(cpu_norm), results(plain_norm), **CLOSE[dtype])


def test_fp8_keeps_each_row_to_three_bits_within_gaudi_2s_range():
    torch.manual_seed(0)
    weight = torch.randn(64, 576) * torch.logspace(-8, 3, 64)[:, None]
    weight[3] = 0
    stored, scale = fp8.quantize(weight)
    values = stored.float()
    assert stored.dtype == torch.float8_e4m3fn
    assert values.abs().max() == 240
    assert torch.equal(scale, scale.bfloat16().float())
    assert ((values * scale[:, None] - weight).abs() <= weight.abs() / 16 + scale[:, None] / 1024).all()
    assert stored.nbytes + scale.nbytes < 0.51 * weight.bfloat16().nbytes


def test_the_widened_product_is_its_twin_and_keeps_no_wide_weight():
    torch.manual_seed(0)
    stock, hidden, upstream = torch.nn.Linear(24, 12), torch.randn(3, 5, 24, requires_grad=True), torch.randn(3, 5, 12)
    kept = []

    def results(product):
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
            output = fp8.Fp8Linear(stock, product, torch.float32)(hidden)
        return output, torch.autograd.grad(output, hidden, upstream)

    torch.testing.assert_close(results(fp8.plain_product), results(fp8.widened_product), **CLOSE[torch.float32])
    assert [each.dtype for each in kept if each.dim() == 2] == [torch.float8_e4m3fn]
    assert (results(fp8.widened_product)[0] - stock(hidden)).norm() < 0.04 * stock(hidden).norm()


def test_an_adapter_over_an_fp8_layer_is_not_rounded_to_fp8():
    stock = torch.nn.Linear(24, 12)

    def adapter(layer):
        torch.manual_seed(0)
        model = peft.get_peft_model(torch.nn.Sequential(layer), peft.LoraConfig(target_modules=["0"]))
        return peft.get_peft_model_state_dict(model)

    narrow = fp8.Fp8Linear(stock, fp8.widened_product, torch.bfloat16)
    torch.testing.assert_close(adapter(narrow), adapter(stock), rtol=0, atol=0)
