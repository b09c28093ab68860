"""One packed path for every decoder, against each stock model on each example alone."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaudi_core import UserError
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.kernels.experts import assign_slots
from gaudi_llm.models.decoding import CachedDecoder, StaticDecoder
from gaudi_llm.models.obstacles import Unpackable
from gaudi_llm.models.paths import choose_path
from gaudi_llm.models.selfcheck import build_packed, examine
from tests.decoders import FAMILIES, LEAKY, make_decoder
from tests.llamas import VOCABULARY
from tests.llm.models.test_forward import make_examples, stock_results, with_gradients
from tests.support import CLOSE

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("small_grids")]

PLAIN_NORMS, PLAIN_ROPE = {"gpt2", "gpt_neox", "cohere"}, {"gpt2", "cohere", "gpt_oss", "deepseek_v3"}


def with_twin(family, **changes):
    """A model that keeps its plain forward pass, and a copy with the same weights."""
    model = make_decoder(family, **changes)
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    model.set_attn_implementation("eager")
    for name, weight in model.named_parameters():
        weight.requires_grad = "vision" not in name and "multi_modal" not in name
    return model, twin


def start(**flags):
    args = LoraArguments(model_name_or_path="", do_train=True, max_shapes=1, **flags)
    return args, CpuRuntime(args, GaudiConfig())


def run_path(twin, examples, **flags):
    args, runtime = start(**flags)
    module, _, batched = choose_path(twin, 43, args, runtime)
    data, rows = batched(examples), range(len(examples))
    batch = data.collate(rows, tuple(size + 3 for size in data.needs(rows)), None)
    return module.train()(batch.inputs)["loss"], batch.count, runtime.record


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_all_gradients_are_stocks(family):
    (model, twin), examples = with_twin(family), make_examples()
    loss, count, record = run_path(twin, examples, router_aux_loss_coef=0)
    assert (record.kernels["forward"], record.fallbacks) == ("packed", [])
    assert ("norm" in record.kernels, "rope" in record.kernels) == (family not in PLAIN_NORMS, family not in PLAIN_ROPE)
    assert ("experts" in record.kernels) == ("num_experts_per_tok" in FAMILIES[family])
    expected = stock_results(model, examples)[1]
    torch.testing.assert_close(with_gradients(model, loss, count), expected, **CLOSE[torch.float32])


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gpt2", "gpt_oss", "deepseek_v3"])
def test_the_cache_gives_stocks_logits(family):
    (model, twin), (args, runtime) = with_twin(family), start()
    decoder = StaticDecoder(CachedDecoder(build_packed(twin, 130, args, runtime, decodes=True), lanes=3), runtime)
    # The longest prompt's last piece would reach into the next lane. Then the lanes change hands, and one stays idle.
    for lengths in ({2: 20, 1: 129}, {1: 9, 0: 40}):
        texts = {lane: torch.randint(VOCABULARY - 3, (length + 1,)).tolist() for lane, length in lengths.items()}
        firsts = {lane: decoder.begin(lane, ids[:-1]) for lane, ids in texts.items()}
        seconds = decoder.advance(texts)
        for lane, ids in texts.items():
            expected = model(torch.tensor([ids])).logits[0, -2:]
            torch.testing.assert_close(torch.stack([firsts[lane], seconds[lane]]), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", LEAKY)
def test_a_model_that_mixes_tokens_elsewhere_is_found_out_and_gets_padded_rows(family):
    (model, twin), examples = with_twin(family), make_examples()
    loss, count, record = run_path(twin, examples, router_aux_loss_coef=0)
    assert (record.kernels["forward"], record.fallbacks) == ("padded rows", [])
    with pytest.raises(Unpackable, match="needs a cache of its own"):
        examine(model, 40, decodes=True)
    expected = stock_results(model, examples)[1]
    torch.testing.assert_close(with_gradients(model, loss, count), expected, **CLOSE[torch.float32])


def test_it_is_the_trial_and_not_the_name_that_decides():
    assert examine(make_decoder("lfm2", layer_types=["full_attention"] * 2), 40).mixes_tokens is False
    with pytest.raises(Unpackable, match="at 257 tokens its RoPE depends on a batch's length"):
        examine(make_decoder("phi3"), 257)


@pytest.mark.parametrize("family", ["bert", "roformer"])
def test_a_model_that_sees_its_targets_is_refused_unless_it_only_decodes(family):
    encoder = make_decoder(family, is_decoder=False)
    with pytest.raises(
        UserError, match=f"This {family} model sees the tokens that it must predict.*set is_decoder to true"
    ):
        build_packed(encoder, 40, *start())
    assert build_packed(encoder, 40, *start(), decodes=True) is None


def test_a_bert_that_is_a_decoder_is_taken():
    args, runtime = start()
    build_packed(make_decoder("bert", is_decoder=True), 40, args, runtime)
    assert "later" not in str(runtime.record.fallbacks)


@pytest.mark.parametrize("family", ["falcon", "stablelm"])
def test_a_known_obstacle_is_a_plain_reason(family):
    args, runtime = start()
    assert build_packed(make_decoder(family), 40, args, runtime) is None
    (fallback,) = runtime.record.fallbacks
    assert fallback["reason"] in (
        "the model's layers cannot tell its attention where each example ends",
        "the model does not take its attention from transformers' interface",  # Falcon in older transformers
    )


@pytest.mark.parametrize(
    ("family", "changes", "flags", "coefficient"),
    [
        ("mixtral", {"output_router_logits": True}, {"router_aux_loss_coef": 0.7}, 0.7),
        ("qwen3_moe", {"router_aux_loss_coef": 0.4}, {"gradient_checkpointing": True}, 0.4),
        ("jamba", {}, {"router_aux_loss_coef": 0.4, "gradient_checkpointing": True}, 0.4),
    ],
)
def test_the_routers_loss_is_stocks_over_the_real_tokens(family, changes, flags, coefficient):
    (model, twin), examples = with_twin(family, **changes), make_examples()
    loss, count, _ = run_path(twin, examples, **flags)
    rows = [torch.tensor(example.ids).long() for example in examples]
    ids, labels, mask = (
        torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=value)
        for each, value in [
            (rows, 0),
            ([row.where(torch.tensor(each.scored), -100) for row, each in zip(rows, examples, strict=True)], -100),
            ([torch.ones_like(row) for row in rows], 0),
        ]
    )
    model.router_aux_loss_coef = coefficient
    expected = model(ids, attention_mask=mask, labels=labels, output_router_logits=True).loss
    results = with_gradients(model, loss, count), with_gradients(model, expected, 1)
    torch.testing.assert_close(*results, **CLOSE[torch.float32])


@given(st.integers(1, 9).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(0, n - 1), min_size=1))))
def test_however_tokens_are_routed_each_gets_a_slot_of_its_own_with_its_expert(case):
    experts, chosen = case
    slots, owners, size = assign_slots(torch.tensor(chosen), experts)
    assert len(set(slots.tolist())) == len(chosen)
    assert owners[slots // size].tolist() == chosen
    assert len(owners) == len(assign_slots(torch.zeros(len(chosen), dtype=torch.long), experts)[1]) <= 2 * experts
