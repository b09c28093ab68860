"""The flags of LoRA for audio and image models, and of merging an adapter."""

from dataclasses import dataclass, fields

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.config.flags import REQUIRED, Arguments, flag

__all__ = ["AdaptedModelArguments", "LoraArguments", "MergeArguments"]


@dataclass(kw_only=True)
class AdaptedModelArguments(ModelArguments):
    """Model."""

    base_model: str | None = flag(None, "where an adapter's base model is, if not where the adapter says")


@dataclass(kw_only=True)
class LoraArguments(Arguments):
    """LoRA."""

    lora_rank: int | None = flag(
        None, "train only adapters of this rank, and the head (default: all weights)", minimum=1, aliases=("lora_r",)
    )
    lora_alpha: float = flag(16, "LoRA's alpha; an adapter's output is scaled by alpha / rank", minimum=0)
    lora_dropout: float = flag(0.05, "dropout rate of each adapter's input", minimum=0, maximum=1)
    lora_target_modules: list[str] | None = flag(None, "layers to adapt, or all-linear (default: queries and values)")
    modules_to_save: list[str] | None = flag(None, "modules besides the head to train whole and save with the adapter")
    use_rslora: bool = flag(False, "scale an adapter's output by alpha / sqrt(rank), not by alpha / rank")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = sorted(self.given_names() & {entry.name for entry in fields(LoraArguments)})
        if given and not self.lora_rank:
            raise UserError(f"--{given[0]} needs --lora_rank, without which all weights train. Add it, or remove this.")


@dataclass(kw_only=True)
class MergeArguments(AdaptedModelArguments):
    """Merging."""

    model_name_or_path: str = flag(REQUIRED, "the folder of an adapter")
    output_dir: str = flag(REQUIRED, "a new or empty folder for the merged model")
