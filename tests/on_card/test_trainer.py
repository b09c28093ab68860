"""The loop on the card, where a test needs to look inside a step."""

import habana_frameworks.torch as htorch
import pytest
import torch

from gaudi_core import GaudiConfig, GaudiTrainer, GaudiTrainingArguments
from tests.text_models import job, train_with_one_bad_gradient

LAZY = htorch.utils.internal.is_lazy()


@pytest.mark.parametrize("max_grad_norm", [0, 1])
@pytest.mark.parametrize("fused", [True, False])
def test_a_gradient_that_is_not_finite_counts_as_zero(tmp_path, fused, max_grad_norm):
    config = GaudiConfig(use_fused_adam=fused, use_fused_clip_norm=fused)
    options = {"output_dir": tmp_path, "max_grad_norm": max_grad_norm, "torch_compile": False}
    spoilt, zeroed = (train_with_one_bad_gradient(value, config, **options) for value in (float("inf"), 0))
    torch.testing.assert_close(spoilt.model.cpu().state_dict(), zeroed.model.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not LAZY, reason="HPU graphs need lazy mode")
def test_autocast_stays_out_of_a_captured_backward_pass(tmp_path):
    def gradients(graphs):
        options = {"bf16": True, "max_steps": 1, "max_shapes": 1, "report_to": "none", "save_strategy": "no"}
        args = GaudiTrainingArguments(tmp_path, use_hpu_graphs_for_training=graphs, **options)
        trainer, seen = GaudiTrainer(args=args, **job("gpt2")), {}
        for name, weight in trainer.model.named_parameters():
            weight.register_post_accumulate_grad_hook(lambda each, name=name: seen.update({name: each.grad.cpu()}))
        trainer.train()
        return seen

    torch.testing.assert_close(gradients(graphs=True), gradients(graphs=False), rtol=0, atol=0)
