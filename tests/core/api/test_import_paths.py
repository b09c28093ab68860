"""What a script finds where it has replaced `optimum.habana` with `gaudi_core`."""

import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
from gaudi_core.utils import check_optimum_habana_min_version, set_seed, warn0

from gaudi_core import GaudiConfig
from tests.llamas import make_llama


@pytest.mark.parametrize(
    ("statement", "cure"),
    [
        ("from gaudi_core.peft.layer import GaudiAdaloraLayerSVDLinearForward", "PEFT's own layers"),
        ("from gaudi_core.transformers.models.llama.modeling_llama import GaudiLlamaDecoderLayer", "transformers' own"),
        ("from gaudi_core.transformers.modeling_utils import GaudiLlamaForCausalLM", "transformers' own"),
        ("from gaudi_core.transformers.trainer import _is_peft_model", "peft.PeftModel"),
        ("from gaudi_core.trl import GaudiSFTTrainer", "gaudi-llm sft"),
        ("from gaudi_core.utils import HabanaProfile", "profiling_steps"),
        ("from gaudi_core import SentenceTransformerGaudiTrainer", "compute_loss"),
    ],
)
def test_what_is_not_offered_says_what_to_do(statement, cure):
    with pytest.raises(ImportError, match=cure):
        exec(statement)


def test_set_seed_seeds_every_generator():
    def draws(seed):
        set_seed(seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(1) == draws(1)
    assert all(one != other for one, other in zip(draws(1), draws(2), strict=True))


def test_warn0_warns_in_the_first_process_alone(monkeypatch):
    with pytest.warns(FutureWarning, match="soon") as caught:
        warn0("soon", FutureWarning)
    assert caught[0].filename == __file__
    monkeypatch.setattr("gaudi_core.api.utils.is_main_process", lambda: False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn0("soon")


@pytest.mark.parametrize(("version", "is_announced"), [("1.9.0", False), ("1.21.0.dev0", False), ("1.22.0", True)])
def test_a_script_for_a_later_release_is_announced(version, is_announced, capsys):
    check_optimum_habana_min_version(version)
    assert (version in capsys.readouterr().err) == is_announced


def test_a_script_may_pass_on_a_missing_config_name():
    assert GaudiConfig.from_pretrained(None).use_fused_adam


@pytest.mark.model
def test_from_pretrained_takes_the_name_of_gaudis_attention(tmp_path):
    (plain := make_llama()).save_pretrained(tmp_path)
    named = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="gaudi_fused_sdpa")
    batch = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "attention_mask": torch.tensor([[0, 1, 1, 1]])}
    torch.testing.assert_close(named(**batch).logits[:, 1:], plain(**batch).logits[:, 1:])


@pytest.mark.slow
@pytest.mark.thorough
def test_the_paths_load_no_torch_and_the_name_is_known_once_transformers_comes():
    script = """
import sys
from gaudi_core.utils import set_seed
from gaudi_core.transformers import GaudiSeq2SeqTrainer
from gaudi_core.transformers.modeling_utils import adapt_transformers_to_gaudi
assert "torch" not in sys.modules
from transformers import AttentionInterface
assert "gaudi_fused_sdpa" in AttentionInterface()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
