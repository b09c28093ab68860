"""What the model card says of using a language model."""

from gaudi_llm.arguments import FormName
from gaudi_llm.data.forms import CHAT_FORMS, prompt_messages, prompt_text

_WHOLE = """from transformers import pipeline

pipe = pipeline("text-generation", model=".")"""
_ADAPTER = """from peft import AutoPeftModelForCausalLM
from transformers import pipeline

pipe = pipeline("text-generation", model=AutoPeftModelForCausalLM.from_pretrained("."), tokenizer=".")"""


def text_usage(form: FormName, stops: int | list[int], is_adapter: bool) -> str:
    """With a prompt in the form that the model was trained on, as it answers no other as well."""
    cells = {"form": form, "prompt": "Name three rivers.", "input": "CREATE TABLE rivers (name TEXT)" * (form == "sql")}
    prompt = prompt_messages(cells) if form in CHAT_FORMS else prompt_text(cells)
    return f"""## Use

In this folder, or with the model's id on the Hub in place of the dot. The prompt has the form of the training rows.

```python
{_ADAPTER if is_adapter else _WHOLE}
prompt = {prompt!r}
answers = pipe(prompt, max_new_tokens=50, do_sample=False, return_full_text=False, eos_token_id={stops})
print(answers[0]["generated_text"])
```"""
