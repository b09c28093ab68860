"""What may happen to a run. As a module, it has each accident befall a `GaudiTrainer` on every rank of a launch."""

import errno
import os
import resource
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from gaudi_core.training.step import Step


def before_update(monkeypatch, step, action):
    update, calls = Step.update, []

    def watched(*arguments):
        calls.append(1)
        if len(calls) == step:
            action()
        update(*arguments)

    monkeypatch.setattr(Step, "update", watched)


@contextmanager
def files_of_at_most(size):
    """A write past it fails in the system, as on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a cut-off cache file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def advised_flags(messages):
    """What the last advice adds to the command."""
    _, found, way = messages.rpartition("run the same command ")
    assert found, messages
    way = way.splitlines()[0].removesuffix(".")
    known = {"again": [], "with another --output_dir": None}
    return known[way] if way in known else shlex.split(way.removeprefix("with "))


def small_bert(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes | changes))


def small_trainer(folder, model=None, **arguments):
    rows = [{"input_ids": [row, 1, 2], "labels": row % 2} for row in range(16)]
    defaults = {"device": "cpu", "report_to": "none", "max_steps": 6, "learning_rate": 1e-2, "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "logging_steps": 1}
    args = GaudiTrainingArguments(str(folder), **defaults | arguments)
    return GaudiTrainer(small_bert() if model is None else model, args=args, train_dataset=rows, eval_dataset=rows)


PLACES = ("batch", "evaluation batch", "metric", "callback", "forward pass")


def failing_trainer(folder, place, rank=0, **arguments):
    """It raises at that place, on one rank, once three steps are done."""
    trainer = small_trainer(folder, eval_strategy="steps", eval_steps=3, **arguments)

    def fail(where):
        if where == place and trainer.state.global_step >= 3 and trainer.args.process_index == rank:
            raise FileNotFoundError("it has vanished")

    def collate(rows):
        fail("batch" if trainer.model.training or trainer.state.log_history[-1:] == scored[-1:] else "evaluation batch")
        return transformers.default_data_collator(rows)

    class Callback(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            fail("callback")

        def on_evaluate(self, args, state, *_, **__):
            scored.append(state.log_history[-1])

    scored = [None]
    trainer.data_collator, trainer.compute_metrics = collate, lambda _: fail("metric") or {}
    trainer.add_callback(Callback())
    trainer.model.classifier.register_forward_hook(lambda layer, *_: fail(layer.training and "forward pass"))
    return trainer


def fail_and_resume(folder, place, rank=0, **arguments):
    with pytest.raises((FileNotFoundError, RuntimeError), match="it has vanished"):
        failing_trainer(folder, place, rank, **arguments).train()
    resumed = failing_trainer(folder, None, **arguments)
    resumed.train(resume_from_checkpoint=True)
    resumed.save_model()
    resumed.save_state()


if __name__ == "__main__":
    folder, way, *places = sys.argv[1:]
    options = {"ddp": {}, "zero3": {"deepspeed": "zero3"}, "fsdp": {"fsdp": ["full_shard"]}}[way]
    for place in places:
        if place == "unbroken":
            (unbroken := failing_trainer(Path(folder, place), None, **options)).train()
            unbroken.save_model()
        elif place == "forward pass":  # which ends the job
            failing_trainer(Path(folder, place), place, 1).train()
        elif place == "full disk":  # the last checkpoint, on the rank that writes least
            trainer = small_trainer(Path(folder, place), save_strategy="steps", **options)
            theirs = "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine.TorchCheckpointEngine.save"
            writer = mock.patch(theirs if way == "zero3" else "gaudi_core.storage.nested.save_file", no_space)
            with writer if way != "zero3" or trainer.args.process_index else mock.MagicMock():
                trainer.train()
            trainer.save_model()
        else:
            fail_and_resume(Path(folder, place), place, 1, **options)
