"""Tiny BERT and GPT-2 jobs for `GaudiTrainer`. Run as a module, it trains them and prints what happened."""

import json
import sys

import gaudi_core

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]


def job(kind, dropout=0.0):
    """The keywords that both `GaudiTrainer` and transformers' `Trainer` take."""
    import datasets
    import numpy as np
    import transformers

    transformers.set_seed(0)
    rng = np.random.default_rng(0)
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    # Runs of the alphabet, so the next letter follows from the last. The class is the half in which a run starts.
    starts, lengths = rng.integers(0, 12, 122), rng.integers(3, 14, 122)
    texts = [" ".join(WORDS[5 + start : 5 + start + length]) for start, length in zip(starts, lengths, strict=True)]
    columns = {"text": texts, **tokenizer(texts, return_token_type_ids=False, add_special_tokens=kind == "bert")}
    if kind == "bert":
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=15, **sizes, **dropouts)
        columns["label"] = (starts >= 6).astype(int)
        keywords = {"model": transformers.BertForSequenceClassification(config), "compute_metrics": accuracy}
    else:
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        ids = {"bos_token_id": 2, "eos_token_id": 3}
        config = transformers.GPT2Config(vocab_size=len(WORDS), n_embd=32, n_layer=2, n_head=2, **ids, **dropouts)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        keywords = {"model": transformers.GPT2LMHeadModel(config), "data_collator": collator}
    data = datasets.Dataset.from_dict(columns)
    splits = {"train_dataset": data.select(range(96)), "eval_dataset": data.select(range(96, 122))}
    return keywords | splits | {"processing_class": tokenizer}


def two_sided_job(kind="t5"):
    """For the Seq2Seq trainers. The answer is every third letter."""
    import transformers

    keywords = job("gpt2")
    tokenizer = keywords["processing_class"]
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    sizes = {"d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    if kind != "t5":
        each = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
        sizes |= {"dropout": 0.0, "init_std": 0.2, "forced_eos_token_id": 3}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), d_model=32, **sizes, **ids)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    for split in ("train_dataset", "eval_dataset"):
        keywords[split] = [
            {"input_ids": row, "attention_mask": [1] * len(row), "labels": [*row[::3], 3]}
            for row in keywords[split]["input_ids"]
        ]
    return keywords | {"model": model, "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer, model)}


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def train(kind, config=None, watch=False, dropout=0.0, **arguments):
    defaults = {"max_steps": 60, "logging_steps": 20, "learning_rate": 3e-3, "adam_epsilon": 1e-12, "report_to": "none"}
    args = gaudi_core.GaudiTrainingArguments(**{"output_dir": "out"} | defaults | arguments)
    keywords = job(kind, dropout)
    keywords["model"].save_pretrained(args.output_dir)
    keywords["model"] = type(keywords["model"]).from_pretrained(args.output_dir)  # as a user's model comes
    dtypes = {}
    for module in keywords["model"].modules() if watch else ():
        if type(module).__name__ in ("Linear", "LayerNorm"):
            module.register_forward_hook(
                lambda each, _, output: dtypes.update({type(each).__name__: str(output.dtype)})
            )
    trainer = gaudi_core.GaudiTrainer(gaudi_config=config, args=args, **keywords)
    trainer.train()
    metrics = trainer.evaluate()
    trainer.save_model()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"losses": losses, "dtypes": dtypes, **metrics}


def train_with_one_bad_gradient(factor, config=None, **arguments):
    """Four steps of BERT, with every gradient of the third multiplied by `factor`."""
    args = gaudi_core.GaudiTrainingArguments(max_steps=4, report_to="none", save_strategy="no", **arguments)
    trainer = gaudi_core.GaudiTrainer(gaudi_config=config, args=args, **job("bert"))
    for weight in trainer.model.parameters():
        weight.register_hook(lambda gradient: gradient * factor if trainer.state.global_step == 2 else gradient)
    trainer.train()
    return trainer


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if "config" in options:
        options["config"] = gaudi_core.GaudiConfig(**options["config"])
        gaudi_core.configure(options["config"], lazy=options.get("use_lazy_mode"))
    print(json.dumps(train(**options)))
