"""Tiny Llamas, their tokenizers, and made-up instructions."""

import json

import numpy as np
import torch

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "café"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('no such role') }}{% endif %}"
    "[{{ message.role }}]\n{{ message.content }}</s>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '\n' }}{% endif %}"
)
BOS, EOS = 0, 1
VOCABULARY = 400
LLAMA_2_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_2_70B |= {"num_key_value_heads": 8, "max_position_embeddings": 4096}
ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:"
)
ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n"
    "### Response:"
)


def alpaca_prompt(row):
    return (ALPACA_WITH_INPUT if row.get("input") else ALPACA).format(**row)


def make_tokenizer(adds_bos=False, chat_template=CHAT_TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": core.pre_tokenizer.alphabet()}
    texts = [ALPACA_WITH_INPUT, " " + " ".join(WORDS * 3)]
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options))
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def make_sentencepiece_tokenizer():
    """As Llama 2's, it puts a space before each text and spells rare characters in bytes."""
    from transformers import LlamaTokenizer

    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abdeor", "▁r"]
    return LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[("▁", "r")])


def make_llama(kind=None, **changes):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config((kind or LlamaConfig)(**sizes | changes)).eval()
    with torch.no_grad():  # norms start at 1 and biases at 0, which would hide a wrong use of them
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) if weight.dim() == 1 else 0
    return model


def write_llama(folder, model=None, tokenizer=None):
    (model or make_llama()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def make_rows(count, seed, sizes=range(1, 12)):
    """The answer repeats the instruction. Every third row has an input."""
    rng = np.random.default_rng(seed)
    phrases = ["".join(f" {word}" for word in rng.choice(WORDS, rng.choice(sizes))) for _ in range(count)]
    return [
        {"instruction": f"Say{phrase}", "input": "" if number % 3 else " cat", "output": phrase}
        for number, phrase in enumerate(phrases)
    ]


def make_pairs(count, seed):
    """The chosen answer repeats the prompt, and the rejected one stammers."""
    return [
        {"prompt": f"{row['instruction']}:", "chosen": row["output"], "rejected": " task" * (1 + number % 5)}
        for number, row in enumerate(make_rows(count, seed))
    ]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows) if path.suffix == ".json" else "".join(json.dumps(row) + "\n" for row in rows))
    return path


@torch.no_grad()
def stock_scores(model, tokenizer, rows):
    """The loss and accuracy on the answers, from stock code and row by row."""
    logits, targets = [], []
    for row in rows:
        start = len(tokenizer(alpaca_prompt(row)).input_ids)
        ids = torch.tensor([*tokenizer(alpaca_prompt(row) + row["output"]).input_ids, EOS])
        logits.append(model.eval()(input_ids=ids[None]).logits[0, start - 1 : -1])
        targets.append(ids[start:])
    logits, targets = torch.cat(logits), torch.cat(targets)
    accuracy = (logits.argmax(dim=-1) == targets).float().mean()
    return {"eval_loss": torch.nn.functional.cross_entropy(logits, targets).item(), "eval_accuracy": accuracy.item()}
