"""A static forward pass over a stock `Wav2Vec2Model`.

Token-wise layers run on frames packed end to end. Attention and the positional convolution gather
them to a few right-padded grids. Whatever varies from batch to batch arrives in `inputs`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_audio.kernels.positional import spectral_positions
from gaudi_audio.models.encoder import PackedEncoder
from gaudi_core.kernels.attention import Attention, masked_score
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.recompute import run_block
from gaudi_core.kernels.rows import take_rows
from gaudi_core.kernels.skipping import passing_over
from gaudi_core.kernels.varlen import Runs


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

    @classmethod
    def of(cls, inputs: Mapping[str, Any], dtype: torch.dtype) -> "Clips":
        grids = Grids.of(inputs)
        masks = grids.cut(torch.where(inputs["cell_mask"], 0, masked_score(dtype)).to(dtype))
        apart = inputs["lengths"] if inputs.get("attends_apart") else None
        skips = "layer_gates" in inputs and not isinstance(inputs["layer_gates"], Tensor)
        key_masks = [each[:, None, None, :] for each in masks]
        return cls(grids, key_masks, inputs["token_first"], apart, Runs.of(inputs), skips)


def _relative_keys(projection: nn.Linear, hidden: Tensor, clips: Clips) -> Tensor:
    """Each key less the first key of its clip, which changes no softmax and no gradient.

    What the keys share can dwarf the rest: wav2vec2-base-960h has scores of 18,000, where bf16 counts in steps of 128.
    """
    relative = hidden - hidden.detach().index_select(0, clips.token_first)
    return passing_over(functional.linear(relative, projection.weight), [projection.bias])


def _queries_and_values(stock: Any, hidden: Tensor, clips: Clips) -> tuple[Tensor, ...]:
    """One product for both saves a card ops and a cast of `hidden`. A CPU would lose more by joining the weights."""
    query, value = stock.q_proj, stock.v_proj
    # A joined gradient lies at another offset than a skipped layer's zeros, and each offset is compiled apart.
    if hidden.is_cpu or clips.skips_layers:
        return query(hidden), value(hidden)
    weight, bias = torch.cat([query.weight, value.weight]), torch.cat([query.bias, value.bias])
    return functional.linear(hidden, weight, bias).chunk(2, dim=-1)


class Block(nn.Module):
    """One transformer layer of either family, on packed frames."""

    index: Tensor
    """A tensor, so that all blocks share their compiled code."""

    def __init__(self, layer: Any, pre_norm: bool, attention: Attention, dtype: torch.dtype, index: int = 0) -> None:
        super().__init__()
        self.register_buffer("index", torch.tensor([index]), persistent=False)
        self.layer = layer
        self.pre_norm = pre_norm
        self.attention = attention
        self.dtype = dtype

    def forward(self, hidden: Tensor, clips: Clips, gates: Tensor | None) -> Tensor:
        """`gates` are those of all blocks: a Gaudi would compile the block again for each slice's offset."""
        layer, output = self.layer, hidden
        if self.pre_norm:
            output = output + self._attend(layer.layer_norm(output), clips)
            output = output + self._feed_forward(layer.final_layer_norm(output))
            if layer.adapter_layer is not None:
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
        def mix(q: Tensor, k: Tensor, v: Tensor, mask: "Tensor | None") -> Tensor:
            return self.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, rate).transpose(1, 2)

        if clips.runs is not None:
            mixed = clips.runs.attend(packed[0], packed[1], packed[2], rate, causal=False)
        elif clips.apart is None:
            mixed = clips.grids.map(mix, packed, clips.key_masks)
        else:
            each_clip = zip(*(each[None].split(clips.apart, dim=1) for each in packed), strict=True)
            mixed = torch.cat([mix(q, k, v, None) for q, k, v in each_clip], dim=1)
        return dropout_like(self.layer.dropout, stock.out_proj(mixed.reshape(hidden.shape)))

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        stock = self.layer.feed_forward
        hidden = dropout_like(stock.intermediate_dropout, stock.intermediate_act_fn(stock.intermediate_dense(hidden)))
        return dropout_like(stock.output_dropout, stock.output_dense(hidden))


class StaticWav2Vec2(nn.Module):
    def __init__(self, stock: Any, attention: Attention, dtype: torch.dtype, recompute: bool = False) -> None:
        super().__init__()
        self.stock = stock
        self.dtype = dtype
        self.recompute = recompute
        self.pre_norm: bool = stock.config.do_stable_layer_norm
        self.encoder = PackedEncoder(stock.feature_extractor, dtype)
        self.blocks = nn.ModuleList(
            Block(layer, self.pre_norm, attention, dtype, index) for index, layer in enumerate(stock.encoder.layers)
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
            if gates is None or isinstance(gates, Tensor):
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
        return dropout_like(stock.dropout, stock.projection(stock.layer_norm(features)))

    def _positions(self, hidden: Tensor, grids: Grids, inputs: Mapping[str, Any]) -> Tensor:
        stock = self.stock.encoder.pos_conv_embed
        if "lengths" in inputs:
            return spectral_positions(stock, hidden, inputs["lengths"], self.dtype)
        conv, weight = stock.conv, stock.conv.weight  # each read of it computes its norm

        def convolve(grid: Tensor, mask: Tensor) -> Tensor:
            # In the weights' dtype, in case a custom autocast list lacks conv1d.
            signal = torch.where(mask.unsqueeze(-1), grid, 0).to(conv.bias.dtype).transpose(1, 2)
            return functional.conv1d(signal, weight, conv.bias, 1, conv.padding, 1, conv.groups)[
                ..., : grid.shape[1]
            ].mT

        positions: Tensor = stock.activation(grids.map(convolve, [hidden], grids.cut(inputs["cell_mask"])))
        return positions

    def _mask(self, hidden: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        if "time_mask" in inputs:
            embedding = self.stock.masked_spec_embed.to(hidden.dtype)
            hidden = torch.where(inputs["time_mask"].unsqueeze(-1), embedding, hidden)
        if "feature_mask" in inputs:
            hidden = torch.where(inputs["feature_mask"], 0, hidden)
        return hidden


class StaticHead(nn.Module):
    """The logits of a stock model with a head, each clip's as if it ran alone."""

    stock_class: ClassVar[Any]

    def __init__(self, model: Any, attention: Attention, dtype: torch.dtype, recompute: bool = False) -> None:
        super().__init__()
        self.model = model
        self.backbone = StaticWav2Vec2(model.wav2vec2, attention, dtype, recompute)

    @classmethod
    def obstacle(cls, model: Any) -> str | None:
        """Why `model` has no static forward pass, if it has none."""
        if type(model) is not cls.stock_class:
            return f"{type(model).__name__} has none"
        return "a model with --add_adapter has none" if model.config.add_adapter else None
