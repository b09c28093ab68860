"""Whether a model may run on packed examples, found by trial on a small copy, and with which kernels."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.kernels.attention import choose_attention, demanding_flag
from gaudi_core.kernels.loss import Head, summed_scores
from gaudi_core.kernels.stock import prepare_stock
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, find_mismatch, with_gradient
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_llm.arguments import KernelArguments
from gaudi_llm.data.batches import PackedExamples, PaddedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.kernels.experts import choose_experts, use_static_experts
from gaudi_llm.kernels.pointwise import choose_norm, choose_rope
from gaudi_llm.models.attending import Rows, Rule
from gaudi_llm.models.decoding import CachedDecoder
from gaudi_llm.models.miniature import VOCABULARY, build_miniature
from gaudi_llm.models.obstacles import SeesAhead, Unpackable
from gaudi_llm.models.packed import Anatomy, PackedDecoder
from gaudi_llm.models.swaps import Kernels, find_rms_norms, rotary_tables

# The first two begin alike. The last shares no token with them, and is packed after them.
_ROWS = [5, 9, 3, 60, 8, 21, 4], [5, 9, 30, 2], [11, 7, 7]
_POSITIONS = 16
_ROUNDING = 1e-4


class _Leak(Unpackable):
    pass


def build_packed(
    stock: Any, positions: int, args: KernelArguments, runtime: Runtime, decodes: bool = False
) -> PackedDecoder | None:
    """None, out loud, where the stock forward pass has to run."""
    record, anatomy, obstacle = runtime.record, Anatomy(), None
    try:
        anatomy = examine(stock, positions, decodes)
    except Unpackable as error:
        if isinstance(error, SeesAhead) and not decodes:  # in decoding, no later token exists yet
            raise _no_decoder(stock.config) from None
        obstacle = str(error)
    choose_experts(stock, runtime)
    if not accept(runtime, "a packed forward pass", obstacle, fallback="the stock model"):
        record.kernels["forward"] = "stock"
        prepare_stock(stock, runtime)
        return None
    record.kernels["forward"] = "padded rows" if anatomy.mixes_tokens else "packed"
    if anatomy.mixes_tokens:
        notice("This model mixes tokens outside attention, so each example gets a padded row of its own.")
    runtime.spare_fp32_from_autocast()
    kernels = Kernels(dtype=runtime.dtype, adapter_dtype=runtime.linear_dtype())
    if anatomy.needs_scores:
        record.kernels["attention"] = "plain attention"
        if flag := demanding_flag(runtime):
            notice(f"With {flag} too this model runs plain attention, as no fused kernel caps scores or has sinks.")
    elif anatomy.head_size:
        kernels = replace(kernels, attention=choose_attention(runtime, causal=True))
    if anatomy.norms:
        kernels = replace(kernels, norm=choose_norm(runtime))
    if anatomy.has_usual_rope:
        kernels = replace(kernels, rope=choose_rope(runtime, args.use_fused_rope))
    return PackedDecoder(stock, anatomy, kernels, positions)


def _no_decoder(config: Any) -> UserError:
    has_switch = getattr(config, "is_decoder", None) is False
    return UserError(
        f"This {config.model_type} model sees the tokens that it must predict, so its loss would mean nothing. "
        f"Give a decoder-only model{', or set is_decoder to true in its config.json' * has_switch}."
    )


def check_packed_forward(stock: Any) -> str | None:
    try:
        examine(stock, _POSITIONS, decodes=True)
    except Unpackable as error:
        return str(error)
    return None


def examine(stock: Any, positions: int, decodes: bool = False) -> Anatomy:
    """Raises `Unpackable`. Of `stock` it needs only the class and the config."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), quiet_transformers():
            torch.default_generator.manual_seed(0)
            return _examine(build_miniature(stock), positions, decodes)
    except Unpackable:
        raise
    except Exception as error:  # a model's code raises any kind
        raise Unpackable(f"the self-check raised {type(error).__name__}: {first_line(error)}") from error


def _examine(model: Any, positions: int, decodes: bool) -> Anatomy:
    if _sees_ahead(model):
        raise SeesAhead("the model lets each token see later ones")
    decoder = model.get_decoder()
    if not decoder._can_set_attn_implementation():
        raise Unpackable("the model does not take its attention from transformers' interface")
    kinds = " ".join(str(each.rope_type) for each in decoder.modules() if hasattr(each, "rope_type"))
    follows_length = "dynamic" in kinds or "longrope" in kinds
    if follows_length and _is_stretched(decoder.rotary_emb, positions):
        raise Unpackable(f"at {positions} tokens its RoPE depends on a batch's length")
    inner = [name for name, each in decoder.named_modules() if type(each) is nn.Linear][:1]
    if inner:
        adapter = peft.LoraConfig(r=2, target_modules=inner[0], init_lora_weights=False)
        peft.inject_adapter_in_model(adapter, decoder).requires_grad_(True).eval()
    logits = [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in _ROWS]
    scored, targets = torch.cat([each[:-1] for each in logits]), torch.tensor([i for ids in _ROWS for i in ids[1:]])
    expected = _results(model, scored, functional.cross_entropy(scored, targets, reduction="sum"))
    expected |= {"decoding": torch.stack([each[-1] for each in logits])} if decodes else {}

    plain = _read_ending(model)
    swapped = replace(plain, norms=find_rms_norms(decoder), has_usual_rope=hasattr(decoder, "rotary_emb"))
    # Without the tables, such a RoPE would read the positions from the device.
    choices = [swapped] if follows_length else [swapped, replace(swapped, has_usual_rope=False), plain]

    def first_to_agree(mixes_tokens: bool) -> Anatomy:
        for anatomy in choices:
            trial = _Trial(copy.deepcopy(model), replace(anatomy, mixes_tokens=mixes_tokens), decodes)
            if (mismatch := find_mismatch(trial.run, lambda: expected)) is None:
                return trial.anatomy
        raise Unpackable(mismatch)

    try:
        return first_to_agree(mixes_tokens=False)
    except _Leak:
        if decodes:
            raise Unpackable("it mixes tokens outside attention, and so needs a cache of its own") from None
        return first_to_agree(mixes_tokens=True)


def _sees_ahead(model: Any) -> bool:
    """Whether the logits before a row's last token depend on that token."""
    probes: list[Tensor] = []

    def add_probe(module: nn.Module, ids: Any, embedded: Tensor) -> Tensor:
        probes.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + probes[-1]

    with model.get_input_embeddings().register_forward_hook(add_probe):
        logits = model(torch.tensor(_ROWS[:1]), use_cache=False).logits[0]
    if not probes:
        return False
    reach = torch.autograd.grad(logits[:-1].square().sum(), probes[0])[0].flatten(0, -2).abs()
    return bool(reach[-1].max() > _ROUNDING * reach.max())


def _results(model: Any, logits: Tensor, loss: Tensor) -> dict[str, Tensor]:
    return with_gradient(nn.ModuleList([model.get_decoder(), model.get_output_embeddings()]), logits, loss)


def _is_stretched(rotary: Any, positions: int) -> bool:
    short, long = rotary_tables(rotary, 2), rotary_tables(rotary, max(2, positions))
    return not all(short[kind].allclose(long[kind][..., :2, :], atol=0) for kind in short)


@torch.no_grad()
def _read_ending(model: Any) -> Anatomy:
    """What follows the blocks. The head's output is replaced by a probe, to see what the model makes of it."""
    probe, decoder = torch.linspace(-200, 200, VOCABULARY), model.get_decoder()
    probe[:2] = torch.tensor([2.0**-20, 2.0**40])
    outputs: dict[str, Any] = {}
    hooks = [model.get_output_embeddings().register_forward_hook(lambda *call: probe.expand_as(call[2]).clone())]
    for name, child in [*decoder.named_children(), ("", decoder)]:
        hooks.append(child.register_forward_hook(lambda *call, name=name: outputs.update({name: call[2]})))
    logits = model(torch.tensor(_ROWS[:1]), use_cache=False).logits[0, 0]
    for hook in hooks:
        hook.remove()
    scale, largest = float(logits[0] / probe[0]), float(logits[1])
    scale, cap = 1.0 if abs(scale - 1) < 1e-6 else scale, largest if largest < scale * 2.0**39 else None
    if logits.shape != probe.shape or not Head(nn.Identity(), scale, cap)(probe).allclose(logits, rtol=1e-4):
        raise Unpackable("it does more to its logits than to scale and cap them")
    last = outputs.pop("")[0]
    names = (name for name, each in outputs.items() if isinstance(each, Tensor) and each.data_ptr() == last.data_ptr())
    return Anatomy(scale, cap, next((name for name in names if "norm" in name.lower() or "ln" in name), None))


class _Trial:
    """The packed pass over a small copy. It stands in as the context, to see how the model attends."""

    def __init__(self, model: Any, anatomy: Anatomy, decodes: bool) -> None:
        self.anatomy, self._model, self._decodes = anatomy, model, decodes
        rows = [np.array(ids, np.int32) for ids in _ROWS]
        examples = [Example(ids, np.arange(len(ids)) > 0) for ids in rows]
        data = PaddedExamples(examples) if anatomy.mixes_tokens else PackedExamples(examples, 1, True)
        self._batch = data.collate(range(len(rows)), tuple(size + 2 for size in data.needs(range(len(rows)))), None)

    def attend(self, layer: nn.Module, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        has_window = self.anatomy.has_window or rule.window is not None
        needs_scores = self.anatomy.needs_scores or rule.needs_scores
        self.anatomy = replace(self.anatomy, head_size=q.shape[-1], has_window=has_window, needs_scores=needs_scores)
        return Rows.of(self._batch.inputs).attend(layer, rule, q, k, v)

    def run(self) -> dict[str, Tensor]:
        inputs, count = self._batch.inputs, self._batch.count
        use_static_experts(self._model)
        packed = PackedDecoder(self._model, self.anatomy, Kernels(), _POSITIONS)
        states = packed.read_out(packed.run_blocks(inputs["ids"], inputs["positions"], self), inputs["scored_token"])
        (reach,) = torch.autograd.grad(states[count - 1].square().sum(), packed.embedding.weight, retain_graph=True)
        if reach[_ROWS[0] + _ROWS[1]].any():
            raise _Leak("one example sees another")
        loss = summed_scores(packed.head, states, inputs["targets"], inputs["is_scored"], rows=4)["loss"]
        results = _results(self._model, packed.head(states)[:count], loss)
        with torch.no_grad():
            # A model that looks its ids up again from the embeddings fails here.
            packed.run_blocks(inputs["ids"], inputs["positions"], self, noise=torch.ones(inputs["ids"].numel()))
            if self._decodes:
                cached, lanes = CachedDecoder(packed, len(_ROWS)), range(len(_ROWS))
                for lane, ids in enumerate(_ROWS):
                    cached(cached.inputs([lane], [ids[:-1]], [0], 0).inputs)
                ends = cached.inputs(lanes, [ids[-1:] for ids in _ROWS], [len(ids) - 1 for ids in _ROWS], 0)
                results["decoding"] = cached(ends.inputs)["logits"]
        return results
