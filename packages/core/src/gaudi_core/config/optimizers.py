"""transformers' names for optimizers and schedules, and what each means here."""

from typing import Literal

__all__ = ["OptimizerName"]

SchedulerType = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
    "reduce_lr_on_plateau",
    "greedy",
]
FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")

PlainAdamW = Literal["adamw_torch", "adamw_torch_fused"]
OtherAdamW = Literal[
    "adamw_hf",
    "adamw_apex_fused",
    "adamw_anyprecision",
    "adamw_torch_xla",
    "adamw_torch_npu_fused",
    "adamw_torch_4bit",
    "adamw_torch_8bit",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
]
OptimizerName = Literal[PlainAdamW, "sgd", "adagrad", "rmsprop", "adafactor", "stable_adamw", OtherAdamW]

REFUSED = {
    "galore|apollo": "its projections cannot be saved without pickle. LoRA saves as much memory",
    "lomo": "it steps within the backward pass, before the gradient is reduced and clipped",
    "schedule_free": "it keeps other weights for evaluating and saving than for training",
    "lion|ademamix|rmsprop_bnb": "it needs bitsandbytes' kernels, which gaudi-core does not use",
    "grokadamw": "it follows a signal that only a script can give it. Pass it to GaudiTrainer in optimizers=",
}
"""The reason, by a pattern in the name."""
