import numpy as np
import pytest
import transformers

from gaudi_core import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments, GaudiTrainingArguments, UserError
from tests.support import Output
from tests.text_models import job, two_sided_job

pytestmark = pytest.mark.model


def make(folder, keywords, **arguments):
    arguments = {"predict_with_generate": True, "report_to": "none", "device": "cpu"} | arguments
    return GaudiSeq2SeqTrainer(args=GaudiSeq2SeqTrainingArguments(folder, **arguments), **keywords)


def stock(folder, keywords, **arguments):
    args = transformers.Seq2SeqTrainingArguments(folder, predict_with_generate=True, use_cpu=True, **arguments)
    return transformers.Seq2SeqTrainer(args=args, **keywords)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"generation_max_length": 7, "generation_num_beams": 3}, {}),
        ({"generation_max_length": 7}, {"max_new_tokens": 3, "num_beams": 2}),
        ({"generation_config": transformers.GenerationConfig(max_length=9, decoder_start_token_id=0)}, {}),
    ],
)
def test_it_predicts_as_transformers_does(arguments, options, tmp_path):
    rows = two_sided_job()["eval_dataset"][:16]
    ours, theirs = (
        each(tmp_path, two_sided_job("bart"), **arguments).predict(rows, **options) for each in (make, stock)
    )
    np.testing.assert_array_equal(ours.predictions, theirs.predictions)
    np.testing.assert_array_equal(ours.label_ids, theirs.label_ids)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-5)


def test_a_decoder_does_not_go_on_from_planned_padding(tmp_path):
    def predict(trainer, **arguments):
        keywords = job("gpt2")
        keywords["processing_class"].padding_side = "left"
        rows = keywords["eval_dataset"].sort("text").select(range(12))
        return trainer(tmp_path, keywords, per_device_eval_batch_size=2, **arguments).predict(rows, max_new_tokens=2)

    np.testing.assert_array_equal(predict(make, max_shapes=1).predictions, predict(stock).predictions)


def test_each_evaluation_set_gets_the_keywords(tmp_path):
    keywords = two_sided_job() | {"compute_metrics": lambda result: {"width": result.predictions.shape[1]}}
    rows = keywords["eval_dataset"]
    metrics = make(tmp_path, keywords).evaluate({"a": rows[:2], "b": rows[2:4]}, min_length=25, max_length=25)
    assert (metrics["eval_a_width"], metrics["eval_b_width"]) == (25, 25)


def test_a_generation_config_is_read_and_saved(tmp_path):
    (tmp_path / "own.json").write_text('{"max_length": 6, "decoder_start_token_id": 0}')
    given = transformers.GenerationConfig(max_length=6, decoder_start_token_id=0)
    for config in (tmp_path / "own.json", given):
        make(tmp_path, two_sided_job(), generation_config=config).save_model()
        assert Output(tmp_path).json("generation_config.json")["max_length"] == 6


def test_the_parser_takes_its_flags():
    words = ["--predict_with_generate", "--generation_config=some/name", "--generation_num_beams=4"]
    (args,) = transformers.HfArgumentParser(GaudiSeq2SeqTrainingArguments).parse_args_into_dataclasses(words)
    assert (args.predict_with_generate, args.generation_config, args.generation_num_beams) == (True, "some/name", 4)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="GaudiSeq2SeqTrainingArguments"):
        GaudiSeq2SeqTrainer(args=GaudiTrainingArguments(), **two_sided_job())
    with pytest.raises(UserError, match="num_beams needs predict_with_generate"):
        make(tmp_path, two_sided_job(), predict_with_generate=False).evaluate(num_beams=2)
    with pytest.raises(UserError, match=r"generation_config cannot be used.*temperature"):
        make(tmp_path, two_sided_job(), generation_config=transformers.GenerationConfig(temperature=0.5))
    with pytest.raises(UserError, match="needs a model that generates"):
        make(tmp_path, job("bert")).evaluate()
