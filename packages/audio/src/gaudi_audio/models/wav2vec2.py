"""A static forward pass over a stock `Wav2Vec2Model`.

Token-wise layers run on frames packed end to end. Attention and the positional convolution gather
them to a right-padded grid. Whatever varies from batch to batch arrives in `inputs`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_audio.kernels.positional import spectral_positions
from gaudi_audio.models.encoder import PackedEncoder
from gaudi_core.kernels.attention import Attention, masked_score
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.recompute import run_block
from gaudi_core.kernels.rows import take_rows

SCORES_PER_CALL = 8192
"""On a CPU, starting an attention costs about as much as this many scores in each head."""


class Grid(NamedTuple):
    """Moves frames between `[tokens, ...]` and `[examples, width, ...]`. See `pack_frames`."""

    mask: Tensor
    grid_token: Tensor
    token_cell: Tensor
    token_first: Tensor
    lengths: tuple[int, ...] | None
    """Given where small ops are cheap and shapes are free, so that long clips need no grid."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Grid":
        indices = inputs["grid_token"], inputs["token_cell"], inputs["token_first"]
        return cls(inputs["grid_mask"], *indices, inputs.get("lengths"))

    def spread(self, packed: Tensor) -> Tensor:
        """Spare cells hold copies of a real frame."""
        return take_rows(packed, self.grid_token).view(*self.mask.shape, -1)

    def spread_with_zeros(self, packed: Tensor) -> Tensor:
        return torch.where(self.mask.unsqueeze(-1), self.spread(packed), 0)

    def pack(self, padded: Tensor) -> Tensor:
        return take_rows(padded.reshape(self.mask.numel(), -1), self.token_cell)


def _pads_little(lengths: tuple[int, ...]) -> bool:
    """Whether one attention over the grid costs less than one for each clip."""
    return sum(max(lengths) ** 2 - length**2 for length in lengths) < SCORES_PER_CALL * (len(lengths) - 1)


def _relative_keys(projection: nn.Linear, hidden: Tensor, grid: Grid) -> Tensor:
    """Each key less the first key of its clip, which changes no softmax and no gradient.

    What the keys share can dwarf the rest: wav2vec2-base-960h has scores of 18,000, where bf16 counts in steps of 128.
    """
    relative = hidden - hidden.detach().index_select(0, grid.token_first)
    return functional.linear(relative, projection.weight, 0 * projection.bias)  # every weight must get a gradient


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

    def forward(self, hidden: Tensor, grid: Grid, key_mask: Tensor, gates: Tensor | None) -> Tensor:
        """`gates` are those of all blocks: a Gaudi would compile the block again for each slice's offset."""
        layer, output = self.layer, hidden
        if self.pre_norm:
            output = output + self._attend(layer.layer_norm(output), grid, key_mask)
            output = output + self._feed_forward(layer.final_layer_norm(output))
            if layer.adapter_layer is not None:
                output = output + layer.adapter_layer(output)
        else:
            output = layer.layer_norm(output + self._attend(output, grid, key_mask))
            output = layer.final_layer_norm(output + self._feed_forward(output))
        # Not a product with the gate, which Gaudi's autocast would round to bf16.
        return output if gates is None else torch.where(gates.index_select(0, self.index), output, hidden)

    def _attend(self, hidden: Tensor, grid: Grid, key_mask: Tensor) -> Tensor:
        stock = self.layer.attention
        rate = stock.dropout if self.training else 0.0
        projected = stock.q_proj(hidden), _relative_keys(stock.k_proj, hidden, grid), stock.v_proj(hidden)
        packed = [each.to(self.dtype) for each in projected]  # autocast does not reach fused kernels

        # In quotes, because before 2.10 torch breaks the graph where it evaluates a union.
        def mix(inputs: "Iterable[Tensor]", mask: "Tensor | None") -> Tensor:
            query, key, value = (each.unflatten(-1, (stock.num_heads, -1)).transpose(1, 2) for each in inputs)
            return self.attention(query, key, value, mask, rate).transpose(1, 2)

        if grid.lengths is None or _pads_little(grid.lengths):
            mixed = grid.pack(mix(map(grid.spread, packed), key_mask))
        else:
            clips = zip(*(each[None].split(grid.lengths, dim=1) for each in packed), strict=True)
            mixed = torch.cat([mix(clip, None) for clip in clips], dim=1).reshape(hidden.shape)
        return dropout_like(self.layer.dropout, stock.out_proj(mixed))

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
        grid, encoder = Grid.of(inputs), self.stock.encoder
        hidden = self._mask(self._project(self._features(inputs)), inputs)
        hidden = hidden + self._positions(hidden, grid)
        hidden = dropout_like(encoder.dropout, hidden if self.pre_norm else encoder.layer_norm(hidden))

        key_mask = torch.where(grid.mask, 0, masked_score(self.dtype)).to(self.dtype)[:, None, None, :]
        # Gates are a tensor where steps must be static. Elsewhere they are bools, and a dropped layer is not computed.
        gates = inputs.get("layer_gates", [True] * len(self.blocks))
        is_static = isinstance(gates, Tensor)
        for index, block in enumerate(self.blocks):
            if states is not None:
                states.append(hidden)
            if is_static or gates[index]:
                hidden = self._run(block, hidden, grid, key_mask, gates if is_static else None)
        if states is not None:
            states.append(hidden)
        return encoder.layer_norm(hidden) if self.pre_norm else hidden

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

    def _positions(self, hidden: Tensor, grid: Grid) -> Tensor:
        stock = self.stock.encoder.pos_conv_embed
        if grid.lengths is not None:
            return spectral_positions(stock, hidden, grid.lengths, self.dtype)
        # In the weights' dtype, in case a custom autocast list lacks conv1d.
        return grid.pack(stock(grid.spread_with_zeros(hidden).to(stock.conv.bias.dtype)))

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
