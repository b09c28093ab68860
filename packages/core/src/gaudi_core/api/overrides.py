"""Which methods of a `GaudiTrainer` a script has replaced, and refusing those that would never be called."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError

# What the loops of transformers and optimum-habana call, and ours does not.
_UNCALLED = """training_step get_train_dataloader get_resumed_dataloader get_batch_samples
get_batch_samples_transformers get_decay_parameter_names get_optimizer_cls_and_kwargs get_total_train_batch_size
get_sp_size get_cp_size get_tp_size set_initial_training_values compute_loss_context_manager
autocast_smart_context_manager create_accelerator_and_postprocess propagate_args_to_deepspeed prediction_loop
call_model_init init_hf_repo _inner_training_loop _run_epoch _init_training_state _prepare_for_training
_finalize_training _maybe_log_save_evaluate _evaluate _validate_args _build_accelerator_args _get_dataloader
_get_train_sampler _get_eval_sampler _set_signature_columns_if_needed _remove_unused_columns
_get_collator_with_removed_columns _get_learning_rate _get_num_items_in_batch _prepare_input
_prepare_context_parallel_inputs _defer_fsdp_gradient_reduction _sync_replicated_trainable_parameters _wrap_model
_move_model_to_device _update_auto_batch_size _track_num_input_tokens _mixed_mesh_grad_norm _has_mixed_mesh_grads
_clip_grad_norm _get_grad_norm _zero_model_grad _get_output_dir _determine_best_metric _save _save_checkpoint
_save_rng_state _save_optimizer_and_scheduler _save_scaler _load_from_checkpoint _load_best_model _load_rng_state
_load_optimizer_and_scheduler _load_scaler _load_callback_state _issue_warnings_after_load _push_from_checkpoint
_finish_current_push _hp_search_setup _report_to_hp_search _tune_save_checkpoint""".split()  # noqa: SIM905
# The same, but they change no weight, and a script may have its own use for such a name.
_ANNOUNCED = dict.fromkeys(("num_examples", "floating_point_ops", "store_flos"), "the run's counts do not use it")
_ANNOUNCED["save_model"] = "checkpoints are written without it. A callback's on_save can add to them"
_notice_once = cache(notice)


def _is_ours(kind: type) -> bool:
    return kind is object or kind.__module__.startswith("gaudi_core.")


def overrides(script: Any, name: str) -> bool:
    """In a subclass, in a mixin, or on the instance."""
    first = next(vars(kind)[name] for kind in reversed(type(script).__mro__) if _is_ours(kind) and name in vars(kind))
    return getattr(getattr(script, name), "__func__", None) is not first


def has_own_loss(script: Any) -> bool:
    """Whether the loss is another than the one that the model returns for the collator's batch."""
    is_given = script.compute_loss_func is not None or script.label_smoother is not None
    return is_given or overrides(script, "compute_loss") or overrides(script, "_prepare_inputs")


def check_overrides(kind: type, own: Mapping[str, Any]) -> None:
    """`own` are an instance's attributes."""
    places = {each.__name__: vars(each) for each in kind.__mro__ if not _is_ours(each)} | {"the trainer": own}
    for place, members in places.items():
        if names := [name for name in _UNCALLED if name in members]:
            raise UserError(
                f"GaudiTrainer does not support overriding {', '.join(names)}, as {place} does: it would never be "
                "called. Override compute_loss or prediction_step, or use a callback."
            )
        for name in _ANNOUNCED.keys() & members.keys():
            _notice_once(f"{place} has its own {name}, but {_ANNOUNCED[name]}.")
    ours: set[str] = set()
    for each in kind.__mro__:
        if _is_ours(each):
            ours |= {name for name, value in vars(each).items() if callable(value) and not name.startswith("__")}
        elif hidden := sorted(ours & vars(each).keys()):
            _notice_once(
                f"{each.__name__} comes after GaudiTrainer among the bases of {kind.__name__}, so its "
                f"{', '.join(hidden)} is never called. Put it first."
            )


def refuse_keywords(where: str, keywords: Mapping[str, Any]) -> None:
    """Keywords left at transformers' defaults ask for nothing, and pass."""
    if asked := [name for name, value in keywords.items() if value not in (None, [], (None, None))]:
        raise UserError(f"{where} does not support {', '.join(asked)}. Remove {'them' if len(asked) > 1 else 'it'}.")
