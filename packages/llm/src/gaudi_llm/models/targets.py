"""Which layers a new adapter goes on, and names for them that mean the same layers to stock PEFT."""

from collections.abc import Sequence
from typing import Any

from peft.utils import constants

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.storage.targets import (
    ALL_LINEAR,
    KEYS,
    QUERIES,
    VALUES,
    check_names,
    leaf,
    lies_in,
    matching,
    shortest,
    split_names,
)
from gaudi_llm.arguments import METHOD_FLAGS, AdapterArguments
from gaudi_llm.models.anatomy import (
    dimensions,
    features,
    has_stacked_experts,
    linear_layers,
    repeated_blocks,
    text_modules,
)


def choose_targets(stock: Any, args: AdapterArguments) -> dict[str, Any]:
    """The entries of PEFT's config that name modules."""
    method, model = args.peft_type, _Layers(stock)
    flag = next(name for name, key in METHOD_FLAGS[method].items() if key == "target_modules")
    known, names = model.norms if method == "ln_tuning" else model.matrices, split_names(getattr(args, flag))
    if takes_all := names == [ALL_LINEAR] and method != "ln_tuning":
        names = model.linear
        if model.has_experts:
            notice(f"{ALL_LINEAR} leaves the routers and the stacked experts frozen.")
    elif names:
        check_names(
            names, known, flag, f"; {ALL_LINEAR}, given alone, takes all in the blocks" * (method != "ln_tuning")
        )
    elif isinstance(usual := model.usual(f"{method.upper().replace('_', '')}_TARGET"), str):
        return {"target_modules": usual, "modules_to_save": _choose_saved(model, args, ())}  # a pattern
    elif not (names := usual if matching(usual or (), model.text) else model.defaults(method)):
        raise UserError(f"A {stock.config.model_type} model has no layers that {method} usually takes. Give --{flag}.")
    chosen = matching(names, known if getattr(args, flag) else model.text)
    saved = _choose_saved(model, args, () if takes_all else chosen)
    if takes_all:
        chosen = names = [each for each in chosen if not lies_in(each, matching(saved or (), model.text))]
    targets: Any = model.spell(names, chosen)
    if method == "ia3":
        return _with_feedforward(model, args, targets, chosen) | {"modules_to_save": saved}
    if takes_all and not model.has_experts and len(model.text) == len(model.everything):
        targets = ALL_LINEAR
    return {"target_modules": targets, "modules_to_save": saved}


class _Layers:
    """The names of a model's modules, by kind."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._width = stock, stock.get_input_embeddings().embedding_dim
        self.everything, self.text = dict(stock.named_modules()), text_modules(stock)
        weights = {name: each._parameters.get("weight") for name, each in self.text.items()}
        self.matrices = [name for name, weight in weights.items() if weight is not None and dimensions(weight) == 2]
        self.norms = [name for name, weight in weights.items() if weight is not None and dimensions(weight) == 1]
        head = stock.get_output_embeddings()
        self.linear = [name for name, each in linear_layers(stock).items() if name in self.text and each is not head]
        blocks = {each for block in repeated_blocks(stock) for each in block.modules()}
        self._inner = [name for name in self.linear if not blocks or self.text[name] in blocks]
        self.has_experts = has_stacked_experts(stock)

    def usual(self, kind: str) -> Any:
        """The family's entry in one of PEFT's tables."""
        config, table = self._stock.config, getattr(constants, f"TRANSFORMERS_MODELS_TO_{kind}_MODULES_MAPPING")
        return table.get(config.model_type) or table.get(config.get_text_config().model_type)

    def defaults(self, method: str) -> list[str]:
        """For a family that PEFT has none for: the layers that each method's paper takes."""
        if method == "ln_tuning":
            return shortest(self.norms, self.text)
        words = VALUES | (KEYS if method == "ia3" else QUERIES)
        found = [name for name in self._inner if words.intersection(leaf(name).lower().split("_"))]
        # Without attention, or where its names say nothing, those that read the hidden states.
        found = found or [name for name in self._inner if features(self.text[name])[0] == self._width]
        return shortest(found + self.feedforward() * (method == "ia3"), self.text)

    def feedforward(self) -> list[str]:
        """The layers that end an MLP."""
        found = [name for name in self._inner if not self._attends(name)]
        sizes = {name: features(self.text[name]) for name in found}
        usual = matching(self.usual("IA3_FEEDFORWARD") or (), self.linear)
        return usual or [name for name, (inputs, outputs) in sizes.items() if inputs != outputs == self._width]

    def spell(self, names: Sequence[str], chosen: Sequence[str]) -> list[str]:
        """`names`, unless PEFT would take more for them: a tower's layers, or experts named like an MLP's layers."""
        means_experts = self.has_experts and not all(map(self._attends, chosen))
        return list(chosen if means_experts or set(matching(names, self.everything)) != set(chosen) else names)

    def _attends(self, name: str) -> bool:
        return "Attention" in type(self.everything[name.rpartition(".")[0]]).__name__


def _with_feedforward(
    model: _Layers, args: AdapterArguments, targets: list[str], chosen: Sequence[str]
) -> dict[str, list[str]]:
    """PEFT wants the names of IA3's feed-forward layers to be among those of its targets."""
    given = split_names(args.feedforward_modules)
    check_names(given, chosen, "feedforward_modules", among="layer that IA3 scales")
    wanted = sorted(set(chosen).intersection(matching(given, chosen) if given else model.feedforward()))
    names = [name for name in targets if set(matching([name], chosen)) <= set(wanted)]
    if sorted(matching(names, chosen)) != wanted:
        targets, names = list(chosen), wanted
    return {"target_modules": targets, "feedforward_modules": names}


def _choose_saved(model: _Layers, args: AdapterArguments, adapted: Sequence[str]) -> list[str] | None:
    names = split_names(args.modules_to_save)
    known = [name for name, each in model.text.items() if name and next(each.parameters(), None) is not None]
    check_names(names, known, "modules_to_save")
    chosen = matching(names, known)
    if both := [name for name in adapted if lies_in(name, chosen)]:
        notice(f"--modules_to_save trains {listing(shortest(both, model.text))} whole, in place of an adapter.")
    return (chosen if matching(names, model.everything) != chosen else names) or None
