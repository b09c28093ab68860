"""LoRA for audio and images, and `merge`."""

import importlib
import json
import shutil

import peft
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_core.training.step import Step
from gaudi_vision.cli import main as vision
from tests.audio_families import write_family
from tests.pictures import make_classifier, stock_loss, write_classifier
from tests.support import CLOSE, NO_RANDOMNESS, assert_identical, stock_inputs, thorough, tiny_config, write_model
from tests.whispers import stock_features, stock_texts

pytestmark = pytest.mark.slow

LORA = ["--do_train", "--lora_rank=2", "--max_steps=2", "--learning_rate=1e-2"]
AUTO_CLASSES = {
    "classify": transformers.AutoModelForAudioClassification,
    "asr": transformers.AutoModelForCTC,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
    "vit": transformers.AutoModelForImageClassification,
    "swin": transformers.AutoModelForImageClassification,
}


class Case:
    """One kind of model: how to train it, and how stock PEFT runs it."""

    def __init__(self, kind, request, tmp_path):
        fixture = request.getfixturevalue
        self.kind, self.is_image = kind, kind in ("vit", "swin")
        self.base = fixture(f"tiny_{kind}" if self.is_image or kind == "whisper" else "tiny_model")
        self.data = fixture("images" if self.is_image else "sounds" if kind == "classify" else "speech") / "test"
        if self.is_image:  # training decodes a large JPEG at a reduced size
            for path in (data := shutil.copytree(self.data, tmp_path / "data")).rglob("*.jpg"):
                Image.open(path).convert("RGB").save(path, "PNG")
            self.data = data
        self.files = sorted(path for path in self.data.rglob("*.*") if path.suffix != ".csv")
        if kind == "swin":  # whose stochastic depth has no flag
            self.base = shutil.copytree(self.base, tmp_path / "base")
            transformers.AutoConfig.from_pretrained(self.base, drop_path_rate=0.0).save_pretrained(self.base)
        runner = fixture("classify_images" if self.is_image else kind)
        own = ["--augmentation=none"] if self.is_image else ["--language=ru"] if kind == "whisper" else NO_RANDOMNESS
        self.run = lambda *flags, **options: runner("--model_name_or_path", self.base, *own, *flags, **options)
        self.main = importlib.import_module(f"gaudi_{'vision' if self.is_image else 'audio'}.cli").main

    def stock(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder / "model_config.json")
        base = AUTO_CLASSES[self.kind].from_pretrained(self.base, config=config, ignore_mismatched_sizes=True)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()

    def inputs(self, folder, path):
        if self.is_image:
            return AutoImageProcessor.from_pretrained(folder, backend="pil")(Image.open(path), return_tensors="pt")
        return (
            {"input_features": stock_features([path])}
            if self.kind == "whisper"
            else {"input_values": stock_inputs(path)}
        )

    def loss(self, model, folder):
        """The mean over the test split, a row at a time."""
        losses, weights = [], []
        for path in self.files:
            if self.kind in ("asr", "whisper"):
                text = dict(line.split(",") for line in (self.data / "metadata.csv").read_text().splitlines())[
                    path.name
                ]
                labels = [transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids[self.kind == "whisper" :]]
            else:
                labels = [model.config.label2id[path.parent.name]]
            losses.append(model(**self.inputs(folder, path), labels=torch.tensor(labels)).loss)
            weights.append(len(labels[0]) if self.kind == "whisper" else 1)
        return sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)

    def predict(self, folder, capsys, *flags):
        capsys.readouterr()
        assert (
            self.main(["predict", "--device=cpu", f"--model_name_or_path={folder}", *map(str, [*flags, *self.files])])
            == 0
        )
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture
def case(request, tmp_path):
    return Case(request.param, request, tmp_path)


@pytest.mark.model
@pytest.mark.parametrize("case", AUTO_CLASSES, indirect=True)
@pytest.mark.parametrize("shapes", [["--max_shapes=1"], thorough([])])
def test_stock_peft_loads_the_adapter_and_has_the_same_gradients(case, shapes, monkeypatch):
    found, finish = {}, Step._finish

    def keeping_gradients(step, total):
        found.update({name: weight.grad.clone() for name, weight in step._task.trained_weights().items()})
        return finish(step, total)

    monkeypatch.setattr(Step, "_finish", keeping_gradients)
    flags = [
        "--lora_target_modules=all-linear",
        "--lora_dropout=0",
        "--per_device_train_batch_size=9",
        "--save_steps=1",
    ]
    output = case.run(*LORA, *flags, *shapes, "--train_dir", case.data)
    assert output.run["kernels"]["forward"].startswith("static")

    folder = output.path / "checkpoint-1"  # the weights from which the last gradients come
    model = case.stock(folder)
    case.loss(model, folder).backward()
    wanted = {name: each.grad for name, each in model.get_base_model().named_parameters() if each.requires_grad}
    torch.testing.assert_close(found, wanted, **CLOSE[torch.float32])
    for projection in ("q_proj", "k_proj", "v_proj"):
        own = [each for name, each in found.items() if f"{projection}.lora_" in name]
        assert own
        assert all(each.any() for each in own)


@pytest.mark.model
@pytest.mark.parametrize("case", ["whisper", "vit", thorough("classify"), thorough("asr")], indirect=True)
def test_the_adapter_and_the_merged_model_predict_alike(case, tmp_path, capsys):
    output = case.run(*LORA, "--do_eval", "--use_rslora")
    merged = tmp_path / "merged"
    assert case.main(["merge", f"--model_name_or_path={output.path}", f"--output_dir={merged}"]) == 0
    with torch.no_grad():
        model = AUTO_CLASSES[case.kind].from_pretrained(merged)
        assert case.loss(model, merged).item() == pytest.approx(output.results["eval_loss"], rel=1e-4)
    moved = shutil.copytree(case.base, tmp_path / "moved")
    results = case.predict(merged, capsys)
    assert results == case.predict(output.path, capsys) == case.predict(output.path, capsys, "--base_model", moved)
    if case.kind == "whisper":  # also from the adapter's folder in one line
        texts = [each["text"] for each in results]
        assert texts == stock_texts(merged, case.files) == stock_texts(output.path, case.files, language="ru")


@pytest.mark.parametrize("case", ["classify", thorough("whisper"), thorough("swin")], indirect=True)
def test_a_resumed_run_is_the_same(case, capsys):
    flags = [*LORA, "--max_steps=4", "--save_steps=2", "--gradient_checkpointing"]
    whole = case.run(*flags)
    assert {name.split(".")[-3] for name in whole.weights if "lora_" in name} == {"q_proj", "v_proj"}
    flags += ["--resume_from_checkpoint", whole.path / "checkpoint-2"]
    assert_identical(whole, case.run(*flags, out="resumed"))
    case.run(*flags, "--lora_alpha=4", out="other", code=2)
    assert "--lora_alpha has changed from 16 to 4" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["whisper"], indirect=True)
def test_a_frozen_encoder_gets_no_adapter(case):
    output = case.run(*LORA, "--freeze_encoder", "--modules_to_save=layer_norm")
    assert {name.split(".")[3] for name in output.weights} == {"decoder"}
    assert "base_model.model.model.decoder.layer_norm.weight" in output.weights


@pytest.mark.parametrize("case", ["classify"], indirect=True)
def test_mistakes_are_named(case, tmp_path, capsys, monkeypatch):
    def refusal(*flags, **options):
        case.run(*flags, code=2, **options)
        return capsys.readouterr().err

    assert "--lora_alpha needs --lora_rank" in refusal("--do_train", "--lora_alpha=4")
    assert "Did you mean q_proj" in refusal(*LORA, "--lora_target_modules", "v_proj", "q_prj")
    assert "a --freeze_ flag freezes" in refusal(*LORA, "--modules_to_save=feature_extractor")
    assert "goes with the folder of an adapter" in refusal(*LORA, "--base_model=x")
    adapter = case.run(*LORA).path
    assert "holds an adapter, and this run makes a whole model" in refusal("--do_train", "--overwrite_output_dir")
    assert "`merge` it first" in refusal(*LORA, "--model_name_or_path", adapter, out="more")
    (adapter / "adapter_model.safetensors").write_bytes(b"cut")
    assert "Cannot load the adapter" in refusal("--do_eval", "--model_name_or_path", adapter, out="more")
    assert case.main(["merge", f"--model_name_or_path={case.base}", f"--output_dir={tmp_path / 'merged'}"]) == 2
    assert "has no adapter_config.json" in capsys.readouterr().err
    monkeypatch.setattr("gaudi_core.storage.adapters.find_spec", lambda name: None)
    assert "pip install peft" in refusal(*LORA, out="more")


@pytest.mark.parametrize("case", ["classify"], indirect=True)
def test_the_self_check_names_an_adapter_that_gets_no_gradient(case, monkeypatch):
    def reading_the_weight(projection, hidden, clips):
        return torch.nn.functional.linear(hidden, projection.weight, projection.bias)

    monkeypatch.setattr("gaudi_audio.models.wav2vec2._relative_keys", reading_the_weight)
    (fallback,) = case.run(*LORA, "--lora_target_modules", "k_proj", "v_proj").run["fallbacks"]
    assert "k_proj.lora_A.default.weight is missing" in fallback["reason"]


def test_a_layer_that_the_stock_model_does_not_call_gets_no_adapter(classify, tmp_path, capsys):
    wavlm = ["--model_name_or_path", write_model(tmp_path / "wavlm", tiny_config(transformers.WavLMConfig))]
    classify(*LORA, *wavlm, code=2)
    assert "does not call k_proj, out_proj, q_proj" in capsys.readouterr().err
    output = classify(*LORA, *wavlm, "--lora_target_modules=all-linear")
    assert (output.run["kernels"]["forward"], output.run["fallbacks"]) == ("static WavLM", [])
    assert "output_dense" in {name.split(".")[-3] for name in output.weights}
    assert not any("_proj.lora" in name for name in output.weights)


def test_an_adapter_is_the_model_that_was_evaluated_also_with_batch_norms(classify, tmp_path):
    trained = classify(*LORA, "--do_eval", "--model_name_or_path", write_family(tmp_path / "base", "conformer"))
    again = classify("--do_eval", "--model_name_or_path", trained.path, out="again")
    assert again.results["eval_loss"] == pytest.approx(trained.results["eval_loss"], rel=1e-5)


def test_a_new_weight_that_no_adapter_would_keep_is_refused(classify, tmp_path, capsys):
    base = write_family(tmp_path / "base", "hubert", use_weighted_layer_sum=True)
    classify(*LORA, "--model_name_or_path", base, code=2)
    assert "lacks layer_weights, which LoRA would not train" in capsys.readouterr().err


_OTHERS = {"resnet": ["--lora_target_modules=convolution"], "dinov2": ["--modules_to_save=embeddings"]}
_LINEAR = ("levit", "convnext", "distilled deit", "mobilevit", "clip")


@pytest.mark.parametrize(
    ("family", "flags"), [*_OTHERS.items(), *(thorough(each, ["--lora_target_modules=all-linear"]) for each in _LINEAR)]
)
def test_the_merged_model_is_the_one_that_was_evaluated(classify_images, images, tmp_path, family, flags):
    base = write_classifier(tmp_path / "base", make_classifier(family))
    output = classify_images(*LORA, "--do_eval", "--model_name_or_path", base, *flags)
    assert output.run["fallbacks"] == []
    assert vision(["merge", f"--model_name_or_path={output.path}", f"--output_dir={tmp_path / 'merged'}"]) == 0
    assert stock_loss(tmp_path / "merged", images / "test") == pytest.approx(output.results["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "flag", "message"),
    [
        ("convnext", "--lora_target_modules=dwconv", "no layer that LoRA can train"),
        ("mobilenet_v2", "--lora_target_modules=convolution", "PEFT cannot adapt this model"),
        ("vit", "--image_size=48", "which an adapter does not keep"),
    ],
)
def test_what_no_adapter_could_keep_is_refused(classify_images, tmp_path, capsys, family, flag, message):
    classify_images(
        *LORA, "--model_name_or_path", write_classifier(tmp_path / "base", make_classifier(family)), flag, code=2
    )
    assert message in capsys.readouterr().err
