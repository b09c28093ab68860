"""`GaudiTrainer` on the packed path, against the same script on the model's own forward pass."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.causal_scripts import PAD, Collator, make_model, make_rows, make_trainer
from tests.decoders import FAMILIES
from tests.support import CLOSE, Output, thorough

pytestmark = pytest.mark.model


def finish(trainer, **options):
    trainer.train(**options)
    trainer.save_model()
    trainer.save_state()
    return Output(Path(trainer.args.output_dir))


def gradients(trainer):
    """Of the first update. The optimizer sees them before they are cleared."""
    seen = []

    def note(*_):
        seen.append({name: each.grad.clone() for name, each in trainer.model.named_parameters() if each.requires_grad})

    with register_optimizer_step_pre_hook(note):
        output = finish(trainer)
    return output, seen[0]


@pytest.fixture
def compare(tmp_path):
    def run_both(model=make_model, close=CLOSE[torch.float32], **options):
        (packed, found), (stock, wanted) = (
            gradients(make_trainer(tmp_path / str(asked), model(), use_packed_path=asked, max_grad_norm=0, **options))
            for asked in (True, False)
        )
        assert stock.run["kernels"]["forward"] != "packed"
        torch.testing.assert_close(found, wanted, **close)
        torch.testing.assert_close(packed.logged("loss"), stock.logged("loss"), **close)
        torch.testing.assert_close(packed.weights, stock.weights, **close)
        return packed

    return run_both


def assert_packed(output):
    assert (output.run["kernels"]["forward"], output.run["fallbacks"]) == ("packed", [])


def other_labels():
    return [row | {"labels": [-100, *row["input_ids"][:-1]]} for row in make_rows()]


def padded_beforehand():
    batch = Collator(width=24)(make_rows())
    return [{key: value[index].tolist() for key, value in batch.items()} for index in range(24)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"max_shapes": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        ("gpt2", {"collator": Collator("left"), "rows": other_labels()}),  # whose positions are learned
        ("llama", {"collator": transformers.default_data_collator, "rows": padded_beforehand()}),
        *(thorough(family, {"collator": Collator("left", 24), "max_shapes": 2}) for family in FAMILIES),
    ],
)
def test_losses_gradients_and_weights_are_the_stock_paths(compare, family, options):
    def model():
        made = make_model(family)
        made.set_attn_implementation("eager" if family == "gemma2" else made.config._attn_implementation)
        return made

    assert_packed(compare(model, **options))


@pytest.mark.parametrize(
    "lora", [{}, thorough({"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]})]
)
def test_so_are_an_adapters(compare, lora):
    def model():
        made = make_model(lora=lora, tie_word_embeddings=False)
        made.enable_input_require_grads()
        return made

    assert_packed(compare(model, gradient_checkpointing=True))


@pytest.mark.parametrize("lora", [{}, thorough(None)])
def test_weights_that_were_loaded_in_bf16_stay_so(compare, lora):
    def model():
        made = make_model(lora=lora, initializer_range=0.05)
        for name, weight in made.named_parameters():
            weight.data = weight.data if "lora_" in name else weight.data.bfloat16()
        return made

    assert_packed(compare(model, CLOSE[torch.bfloat16]))


def test_the_scripts_model_stays_a_stock_one(tmp_path):
    trainer = make_trainer(tmp_path, make_model(lora={}))
    before = {name: set(vars(each)) for name, each in trainer.model.named_modules()}
    assert_packed(finish(trainer))
    model, ids = trainer.model.eval(), torch.tensor([[5, 6, 7]])
    assert before == {name: set(vars(each)) for name, each in model.named_modules()}
    loaded = peft.PeftModel.from_pretrained(make_model(), tmp_path).eval()
    expected = loaded.generate(input_ids=ids, max_new_tokens=4)
    assert model.generate(input_ids=ids, max_new_tokens=4).equal(expected)
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, loaded(ids).logits, **CLOSE[torch.float32])


def test_a_resumed_run_is_identical(tmp_path):
    def run(name, **options):
        model = make_model(lora={"lora_dropout": 0.3}, attention_dropout=0.3)
        return finish(make_trainer(tmp_path / name, model, max_steps=4, save_steps=2, max_shapes=2), **options)

    whole = run("whole")
    resumed = run("resumed", resume_from_checkpoint=whole.path / "checkpoint-2")
    assert_packed(resumed)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


class Doubled(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return {"loss": 2 * super().forward(input_ids, attention_mask, labels=labels).loss}


class Shifted(torch.nn.Module):
    def forward(self, hidden):
        return hidden + hidden.cumsum(dim=1)


def changed(change, family="llama", **options):
    def model():
        made = make_model(family, **options)
        change(made)
        return made

    return {"model": model}


def with_positions(rows):
    batch = Collator()(rows)
    return batch | {"position_ids": 2 * batch["attention_mask"].cumsum(dim=1)}


def without_cap(model):
    if not model._supports_sdpa:
        pytest.skip("this release of transformers has no attention that leaves out the cap")
    model.set_attn_implementation("sdpa")


def with_holes(rows):
    batch = Collator()(rows)
    batch["attention_mask"][:, 1] = 0
    return batch


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"collator": Collator(label_pad=PAD)}, "labels on padding"),
        ({"collator": Collator("left"), "rows": make_rows(prompt=0)}, "predicted from the padding"),
        ({"collator": with_positions}, "hold position_ids"),
        ({"collator": with_holes}, "one run of ones"),
        ({"model": lambda: torch.manual_seed(0) and Doubled(make_model().config)}, "Doubled is not"),
        (changed(lambda model: model.lm_head.register_forward_hook(lambda *call: call[2] / 2)), "lm_head has a hook"),
        (changed(lambda model: setattr(model.model.norm, "forward", torch.tanh)), "model.norm has a forward pass"),
        (changed(lambda model: setattr(model, "loss_function", lambda logits, **_: logits.mean())), "a loss of"),
        (changed(lambda model: setattr(model.model.layers[0].mlp, "act_fn", Shifted())), "has a Shifted"),
        (changed(id, "mixtral", output_router_logits=True), "routers' loss"),
        thorough(changed(without_cap, "gemma2"), "the cap"),
        thorough(changed(id, "lfm2"), "mixes tokens"),
        thorough(changed(id, lora={"use_dora": True}), "variant of LoRA"),
        thorough(changed(id, "opt", ffn_dim=8, word_embed_proj_dim=32) | {"collator": Collator("left")}, "positions"),
    ],
)
def test_what_packing_would_change_takes_the_stock_path(compare, capsys, options, reason):
    output = compare(close={"rtol": 0, "atol": 0}, max_steps=1, **options)
    assert output.run["kernels"]["forward"] != "packed"
    assert reason in capsys.readouterr().err


def test_a_batch_that_turns_out_otherwise_takes_the_stock_pass(compare):
    """The first look at the rows covers one epoch."""
    rows, first = make_rows(8), []

    def collator(batch):
        key = [row["input_ids"] for row in batch]
        first.extend([key] * (len(first) < 2 and key not in first))
        return Collator(label_pad=-100 if key in first else PAD)(batch)

    output = compare(rows=rows, collator=collator, max_steps=4, max_shapes=None)
    assert output.run["kernels"]["forward"] == "packed"
    assert [each["reason"] for each in output.run["fallbacks"]] == ["labels on padding are scored"]
