"""Linear layers that skip padding, against the model's plain pass."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from gaudi_core.api.unpadded import Unpadded
from tests.changed_scripts import with_adapter
from tests.text_models import job

pytestmark = pytest.mark.model

SIZES = {"vocab_size": 31, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def make_batch(lengths, by_token, side="right"):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    ids = torch.randint(5, 31, mask.shape) * mask
    labels = (ids % 2).masked_fill(~mask, -100) if by_token else torch.arange(len(lengths)) % 2
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def run(model, batch, unpadded=None):
    torch.manual_seed(0)
    with unpadded.around(batch) if unpadded else torch.enable_grad(), FlopCounterMode(display=False) as counter:
        loss = model(**batch).loss
    weights = [each for each in model.parameters() if each.requires_grad]
    return (loss, torch.autograd.grad(loss, weights, materialize_grads=True)), counter.get_total_flops()


@pytest.mark.parametrize(
    ("family", "head", "saves"),
    [
        ("bert", "SequenceClassification", 0.55),
        ("bert", "TokenClassification", 0.3),
        ("bert", "MaskedLM", 0.3),
        ("albert", "SequenceClassification", 0.3),  # whose layers are one
        ("llama", "SequenceClassification", 0.3),  # which reads the last token
        ("convbert", "SequenceClassification", 0),  # which mixes in the padding
    ],
)
def test_losses_and_gradients_are_the_plain_ones(family, head, saves):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, embedding_size=32, **SIZES)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    unpadded, by_token = Unpadded(model, lambda batch: model(**batch).loss, {}), head != "SequenceClassification"
    unpadded.around(make_batch([5, 2, 3], by_token))
    batch = make_batch([4, 12, 6, 3, 7], by_token)
    (result, work), (expected, plain_work) = run(model, batch, unpadded), run(model, batch)
    torch.testing.assert_close(result, expected)
    assert work <= (1 - saves) * plain_work if saves else work == plain_work

    scored_padding = batch | {"labels": batch["labels"].clamp(min=0)}
    for odd in (make_batch([4, 12, 6, 3, 7], by_token, "left"), *[scored_padding] * by_token):
        assert run(model, odd, unpadded)[1] == plain_work


@pytest.mark.parametrize("change", [dict, with_adapter])
def test_a_script_gets_it_on_a_cpu_with_the_same_dropout(tmp_path, change):
    trainers = []
    for asked in (True, False):
        args = GaudiTrainingArguments(tmp_path / str(asked), device="cpu", max_steps=4, use_packed_path=asked)
        trainers.append(trainer := GaudiTrainer(args=args, **change(job("bert", dropout=0.1))))
        trainer.train()
        assert ("linear layers" in trainer._runtime.record.kernels) == asked
    torch.testing.assert_close(*(each.model.state_dict() for each in trainers))


def test_a_path_behind_a_weight_of_zero_counts():
    model = job("bert")["model"]
    gate = model.gate = torch.nn.Parameter(torch.zeros(()))
    model.bert.pooler.register_forward_pre_hook(lambda _, given: given[0] + gate * given[0][:, 1:2])
    unpadded, batch = Unpadded(model, lambda batch: model(**batch).loss, {}), make_batch([4, 12, 6], False)
    torch.testing.assert_close(run(model, batch, unpadded)[0], run(model, batch)[0])
    assert gate == 0


def test_a_batch_whose_short_row_has_no_label_decides_nothing():
    torch.manual_seed(0)
    model = transformers.ConvBertForMaskedLM(transformers.ConvBertConfig(embedding_size=32, **SIZES)).eval()
    unpadded, first = Unpadded(model, lambda batch: model(**batch).loss, {}), make_batch([5, 2, 3], True)
    first["labels"][1] = -100
    for batch in (first, make_batch([4, 12, 6], True)):
        torch.testing.assert_close(run(model, batch, unpadded)[0], run(model, batch)[0])


def test_a_batch_norm_reads_the_padding_only_in_training():
    model = job("bert")["model"]
    norm = model.norm = torch.nn.BatchNorm1d(48)
    model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda _, given, output: norm(output.mT).mT)

    def quiet_loss(batch):
        loss = model.eval()(**batch).loss
        model.train()
        return loss

    unpadded, batch = Unpadded(model, quiet_loss, {}), make_batch([4, 12, 6], False)
    torch.testing.assert_close(run(model, batch, unpadded)[0], run(model, batch)[0])
