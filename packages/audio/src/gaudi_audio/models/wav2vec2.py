"""A static forward pass over a stock model that is built as Wav2Vec2 is, such as HuBERT, WavLM or Data2Vec.

Token-wise layers run on frames packed end to end. Attention and the positional convolution gather
them to a few right-padded grids. Whatever varies from batch to batch arrives in `inputs`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_audio.kernels.distances import DistanceTable, has_distance_bias, query_gates, square_bias
from gaudi_audio.kernels.positional import activate, convolve_by_product, spectral_positions
from gaudi_audio.models.encoder import PackedEncoder
from gaudi_core.kernels.attention import Attention, masked_score
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.recompute import run_block
from gaudi_core.kernels.rows import take_rows
from gaudi_core.kernels.skipping import passing_over
from gaudi_core.kernels.varlen import Runs

_BASE_PARTS = {"feature_extractor", "feature_projection", "encoder"}
_ENCODER_PARTS = {"pos_conv_embed", "layer_norm", "dropout", "layers"}
_LAYER_PARTS = {"attention", "dropout", "layer_norm", "feed_forward", "final_layer_norm"}


class Clips(NamedTuple):
    """Which of the packed frames belong together. See `pack_frames`."""

    grids: Grids
    key_masks: list[Tensor]
    """One for each grid."""
    token_first: Tensor
    apart: tuple[int, ...] | None
    """The clips' lengths, where each attends on its own. That suits a CPU, where small ops are cheap."""
    runs: Runs | None
    skips_layers: bool = False
    distances: Tensor | None = None
    """WavLM's first layer makes this table for all. See `DistanceTable`."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any], dtype: torch.dtype) -> "Clips":
        grids = Grids.of(inputs)
        masks = grids.cut(torch.where(inputs["cell_mask"], 0, masked_score(dtype)).to(dtype))
        skips = "layer_gates" in inputs and not isinstance(inputs["layer_gates"], Tensor)
        key_masks = [each[:, None, None, :] for each in masks]
        return cls(grids, key_masks, inputs["token_first"], inputs.get("apart"), Runs.of(inputs), skips)

    def with_distances(self, table: Tensor) -> "Clips":
        return Clips(self.grids, self.key_masks, self.token_first, self.apart, self.runs, self.skips_layers, table)

    def on_grids(self, packed: Tensor | None) -> Sequence[Tensor | None]:
        if packed is None or self.grids.cell_token is None:
            return [None] * len(self.grids.sizes)
        return self.grids.cut(take_rows(packed, self.grids.cell_token))


def _relative_keys(projection: Any, hidden: Tensor, clips: Clips) -> Tensor:
    """Each key less the first key of its clip, which changes no softmax and no gradient.

    What the keys share can dwarf the rest: wav2vec2-base-960h has scores of 18,000, where bf16 counts in steps of 128.
    """
    relative = hidden - hidden.detach().index_select(0, clips.token_first)
    keys: Tensor = _without_bias(projection, relative) if type(projection) is nn.Linear else projection(relative)
    return keys


def _without_bias(linear: nn.Linear, hidden: Tensor) -> Tensor:
    return passing_over(functional.linear(hidden, linear.weight), [linear.bias])


def _leave_out_key_bias(projection: nn.Module) -> None:
    """Of the linear layer inside an adapter, which would add it before the keys are rounded."""
    for inner in projection.modules():
        if inner is projection or type(inner) is not nn.Linear:
            continue
        if inner.bias is not None and inner.bias is getattr(projection, "bias", None):
            vars(inner)["forward"] = partial(_without_bias, inner)


def _queries_and_values(stock: Any, hidden: Tensor, clips: Clips) -> tuple[Tensor, ...]:
    """One product for both saves a card ops and a cast of `hidden`. A CPU would lose more by joining the weights."""
    query, value = stock.q_proj, stock.v_proj
    # A joined gradient lies at another offset than a skipped layer's zeros, and each offset is compiled apart.
    if hidden.is_cpu or clips.skips_layers or type(query) is not nn.Linear or type(value) is not nn.Linear:
        return query(hidden), value(hidden)
    weight, bias = torch.cat([query.weight, value.weight]), torch.cat([query.bias, value.bias])
    return functional.linear(hidden, weight, bias).chunk(2, dim=-1)


class Block(nn.Module):
    """One transformer layer, with its norms before or after, on packed frames."""

    index: Tensor
    """A tensor, so that all blocks share their compiled code."""

    def __init__(self, layer: Any, pre_norm: bool, attention: Attention, dtype: torch.dtype, index: int = 0) -> None:
        super().__init__()
        self.register_buffer("index", torch.tensor([index]), persistent=False)
        self.layer = layer
        self.pre_norm = pre_norm
        self.attention = attention
        self.dtype = dtype
        _leave_out_key_bias(layer.attention.k_proj)

    def forward(self, hidden: Tensor, clips: Clips, gates: Tensor | None) -> Tensor:
        """`gates` are those of all blocks: a Gaudi would compile the block again for each slice's offset."""
        layer, output = self.layer, hidden
        if self.pre_norm:
            output = output + self._attend(layer.layer_norm(output), clips)
            output = output + self._feed_forward(layer.final_layer_norm(output))
            if getattr(layer, "adapter_layer", None) is not None:
                output = output + layer.adapter_layer(output)
        else:
            output = layer.layer_norm(output + self._attend(output, clips))
            output = layer.final_layer_norm(output + self._feed_forward(output))
        # Not a product with the gate, which Gaudi's autocast would round to bf16.
        return output if gates is None else torch.where(gates.index_select(0, self.index), output, hidden)

    def _attend(self, hidden: Tensor, clips: Clips) -> Tensor:
        stock = self.layer.attention
        rate = stock.dropout if self.training else 0.0
        queries, values = _queries_and_values(stock, hidden, clips)
        projected = queries, _relative_keys(stock.k_proj, hidden, clips), values
        # Autocast does not reach fused kernels.
        packed = [each.to(self.dtype).unflatten(-1, (stock.num_heads, -1)) for each in projected]

        # In quotes, because before 2.10 torch breaks the graph where it evaluates a union.
        def mix(q: Tensor, k: Tensor, v: Tensor, mask: "Tensor | None", scales: "Tensor | None") -> Tensor:
            if scales is not None and clips.distances is not None:
                bias = (scales.mT.unsqueeze(-1) * square_bias(clips.distances, q.shape[1])).to(self.dtype)
                mask = bias if mask is None else bias + mask
            return self.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, rate).transpose(1, 2)

        scales = None if clips.distances is None else query_gates(stock, hidden)
        if clips.runs is not None:
            mixed = clips.runs.attend(packed[0], packed[1], packed[2], rate, causal=False)
        elif clips.apart is None:
            mixed = clips.grids.map(mix, packed, clips.key_masks, clips.on_grids(scales))
        else:
            each_clip = zip(*(each[None].split(clips.apart, dim=1) for each in packed), strict=True)
            own = [None] * len(clips.apart) if scales is None else scales[None].split(clips.apart, dim=1)
            mixed = torch.cat([mix(q, k, v, None, each) for (q, k, v), each in zip(each_clip, own, strict=True)], dim=1)
        return dropout_like(self.layer.dropout, stock.out_proj(mixed.reshape(hidden.shape)))

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        stock = self.layer.feed_forward
        hidden = dropout_like(stock.intermediate_dropout, stock.intermediate_act_fn(stock.intermediate_dense(hidden)))
        return dropout_like(stock.output_dropout, stock.output_dense(hidden))


class LeadingBlock(nn.Module):
    """WavLM's first layer. It owns the bias of all, and sharded weights exist only during their block's call."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        self.table = DistanceTable(block.layer.attention)

    def forward(self, hidden: Tensor, clips: Clips) -> tuple[Tensor, Tensor]:
        distances = self.table(self.block.layer.attention.rel_attn_embed, clips.grids.sizes[0][1])
        return self.block(hidden, clips.with_distances(distances), None), distances


class StaticWav2Vec2(nn.Module):
    def __init__(self, stock: Any, attention: Attention, dtype: torch.dtype, recompute: bool = False) -> None:
        super().__init__()
        self.stock = stock
        self.dtype = dtype
        self.recompute = recompute
        self.pre_norm: bool = type(stock.encoder).__name__.endswith("StableLayerNorm")
        self.encoder = PackedEncoder(stock.feature_extractor, dtype)
        layers = stock.encoder.layers
        blocks = [Block(layer, self.pre_norm, attention, dtype, index) for index, layer in enumerate(layers)]
        self.blocks = nn.ModuleList(
            LeadingBlock(block) if hasattr(block.layer.attention, "rel_attn_embed") else block for block in blocks
        )

    def forward(self, inputs: Mapping[str, Any], states: list[Tensor] | None = None) -> Tensor:
        """The last hidden state, `[tokens, hidden]`. `states` collects each layer's input and the last one's output."""
        grids, encoder = Grids.of(inputs), self.stock.encoder
        hidden = self._mask(self._project(self._features(inputs)), inputs)
        hidden = hidden + self._positions(hidden, grids, inputs)
        hidden = dropout_like(encoder.dropout, hidden if self.pre_norm else encoder.layer_norm(hidden))

        hidden = self.run_blocks(hidden, Clips.of(inputs, self.dtype), inputs, states)
        return encoder.layer_norm(hidden) if self.pre_norm else hidden

    def run_blocks(
        self, hidden: Tensor, clips: Clips, inputs: Mapping[str, Any], states: list[Tensor] | None
    ) -> Tensor:
        """Gates are a tensor where every step must run the same ops. Elsewhere a dropped layer is not computed."""
        gates = inputs.get("layer_gates")
        for index, block in enumerate(self.blocks):
            if states is not None:
                states.append(hidden)
            if isinstance(block, LeadingBlock):  # the stock model never drops it either
                hidden, distances = self._run(block, hidden, clips)
                clips = clips.with_distances(distances)
            elif gates is None or isinstance(gates, Tensor):
                hidden = self._run(block, hidden, clips, gates)
            else:
                hidden = (
                    self._run(block, hidden, clips, None) if gates[index] else passing_over(hidden, block.parameters())
                )
        if states is not None:
            states.append(hidden)
        return hidden

    def _run(self, module: nn.Module, *arguments: Any) -> Any:
        return run_block(module, *arguments, recompute=self.recompute)

    def _features(self, inputs: Mapping[str, Any]) -> Tensor:
        """From the cache, from the waveform, or each token from one of the two."""
        cached: Tensor | None = inputs.get("features")
        if cached is not None and "waveforms" not in inputs:
            return cached
        encoded = [self._run(self.encoder, waveform)["features"] for waveform in inputs["waveforms"]]
        fresh = take_rows(torch.cat(encoded), inputs["token_frame"])
        return fresh if cached is None else torch.where(inputs["token_is_fresh"].unsqueeze(-1), fresh, cached)

    def _project(self, features: Tensor) -> Tensor:
        stock = self.stock.feature_projection
        normed = stock.layer_norm(features) if hasattr(stock, "layer_norm") else features
        return dropout_like(stock.dropout, stock.projection(normed))

    def _positions(self, hidden: Tensor, grids: Grids, inputs: Mapping[str, Any]) -> Tensor:
        stock = self.stock.encoder.pos_conv_embed
        for stage in getattr(stock, "layers", [stock]):  # Data2Vec has several
            hidden = self._convolve(stage, hidden, grids, inputs)
        return hidden

    def _convolve(self, stock: Any, hidden: Tensor, grids: Grids, inputs: Mapping[str, Any]) -> Tensor:
        if inputs.get("is_spectral"):
            return spectral_positions(stock, hidden, inputs["token_first"], grids.sizes, self.dtype)
        conv, weight = stock.conv, stock.conv.weight  # each read of it computes its norm
        if hidden.is_cuda:
            cells = torch.where(inputs["cell_mask"].unsqueeze(-1), take_rows(hidden, inputs["cell_token"]), 0)
            convolved = convolve_by_product(cells.to(self.dtype), grids.sizes, weight)
            return activate(stock, take_rows(convolved, inputs["token_cell"]) + conv.bias.to(self.dtype))

        def convolve(grid: Tensor, mask: Tensor) -> Tensor:
            # In the weights' dtype, in case a custom autocast list lacks conv1d.
            signal = torch.where(mask.unsqueeze(-1), grid, 0).to(conv.bias.dtype).transpose(1, 2)
            gap, width = conv.padding[0], grid.shape[1]
            reach = min(gap, width - 1)  # in short clips, the outer taps would meet only zeros
            taps = weight if reach == gap else weight[..., gap - reach : gap + width]
            return functional.conv1d(signal, taps, conv.bias, 1, reach, 1, conv.groups)[..., :width].mT

        return activate(stock, grids.map(convolve, [hidden], grids.cut(inputs["cell_mask"])))

    def _mask(self, hidden: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        if "time_mask" in inputs:
            embedding = self.stock.masked_spec_embed.to(hidden.dtype)
            hidden = torch.where(inputs["time_mask"].unsqueeze(-1), embedding, hidden)
        if "feature_mask" in inputs:
            hidden = torch.where(inputs["feature_mask"], 0, hidden)
        return hidden


class StaticHead(nn.Module):
    """The logits of a stock model with a head, each clip's as if it ran alone."""

    stock_classes: ClassVar[Any]
    """transformers' map from a config's class to that of the model with this head."""

    def __init__(self, model: Any, attention: Attention, dtype: torch.dtype, recompute: bool = False) -> None:
        super().__init__()
        self.model = model
        self.backbone = StaticWav2Vec2(model.base_model, attention, dtype, recompute)

    @classmethod
    def suits(cls, model: Any) -> bool:
        """Whether `model` has the parts that this pass calls, and no others. The self-check then has the last word."""
        base, config = model.base_model, model.config
        if type(config) not in cls.stock_classes or type(model) is not cls.stock_classes[type(config)]:
            return False
        return (
            _parts(base) == _BASE_PARTS
            and _parts(base.encoder) == _ENCODER_PARTS
            and all(_parts(layer) - {"adapter_layer"} == _LAYER_PARTS for layer in base.encoder.layers)
            and "batch_norm" not in _parts(base.encoder.pos_conv_embed)
        )


def _parts(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}


def biases_attention(model: nn.Module) -> bool:
    """If so, the mask needs a gradient, which no fused kernel gives."""
    return any(map(has_distance_bias, model.modules()))
