"""Settings with which a run ends well, and has learnt next to nothing."""

from gaudi_core.common.console import notice
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.optimizers import FOLLOW_A_METRIC
from gaudi_core.training.schedulers import count_warmup

_LEAST_MOVE = 1e-6
"""A ten-thousandth of a usual weight, and far below what bf16 can tell apart."""
_BLINDING = {
    "lora_alpha": 0,
    "lora_dropout": 1,
    "layerdrop": 1,
    "hidden_dropout": 1,
    "feat_proj_dropout": 1,
    "final_dropout": 1,
}
"""Flags of the recipes, with the values at which the input no longer reaches the loss through what trains."""


def doubt_settings(args: TrainingArguments, total_steps: int, has_own_rates: bool = False) -> None:
    """`has_own_rates` is for a script's scheduler, of which the flags say nothing."""
    for name, value in _BLINDING.items():
        if getattr(args, name, None) == value:
            notice(f"With --{name} {value} the model can learn next to nothing from its input. Change it.")
    if has_own_rates:
        return
    warmup = 0 if args.lr_scheduler_type in FOLLOW_A_METRIC else count_warmup(args, total_steps)
    rising = min(warmup, total_steps)
    if warmup >= total_steps:
        notice(
            f"Warm-up takes {warmup} steps and the run has {total_steps}, so the rate only reaches "
            f"{(total_steps - 1) / warmup:.0%} of --learning_rate. Use --warmup_ratio 0.1, or train longer."
        )
    # AdamW moves a weight by about the rate in each step, and a rate that rises starts at 0.
    move = args.learning_rate * (total_steps - rising + rising * (rising - 1) / 2 / max(1, warmup))
    if move < _LEAST_MOVE and (args.uses_adamw or not move):
        notice(
            f"These settings can learn nothing: in {total_steps} steps at --learning_rate {args.learning_rate:g}, "
            f"no weight moves by more than about {move:.1g}. Raise the rate, or train longer."
        )
