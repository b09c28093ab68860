"""The part of a model card that shows how to use the model with stock transformers."""

import json
from typing import Any

from gaudi_core.config.labels import MULTI_LABEL, REGRESSION
from gaudi_core.recipes.classification import label_names, problem_type
from gaudi_core.storage.adapters import adapter_of

__all__ = ["classifier_usage", "pipeline_usage"]

_MOST_LABELS = 200
_OPTIONS = {
    MULTI_LABEL: ', function_to_apply="sigmoid", top_k=None',
    REGRESSION: ', function_to_apply="none", top_k=None',
}


def pipeline_usage(model: Any, program: str, tag: str, imports: str, call: str) -> str:
    """`call` is Python that uses `pipe`. An adapter is merged first, as a pipeline would miss its head's config."""
    start, folder = "In this folder, or with the model's id on the Hub in place of the dot:", "."
    if adapter_of(model):
        command = f"{program} merge --model_name_or_path . --output_dir merged"
        start, folder = (
            f"This is an adapter. In its folder, first make a whole model:\n\n```sh\n{command}\n```",
            "merged",
        )
    loading = f'from transformers import pipeline\n\npipe = pipeline("{tag}", model="{folder}")'
    return f"## Use\n\n{start}\n\n```python\n{imports}{loading}\n{call}\n```"


def classifier_usage(model: Any, program: str, tag: str, imports: str, reading: str, given: str) -> str:
    """`reading` is Python that makes the pipeline's input, which `given` names."""
    call = f"{reading}print(pipe({given}{_OPTIONS.get(problem_type(model.config), '')}))"
    names = label_names(model.config)
    more = f"\n\nThe model's config has all {len(names):,}." * (len(names) > _MOST_LABELS)
    # As JSON in a block, where nothing in a name is markup.
    labels = f"## Labels\n\n```json\n{json.dumps(names[:_MOST_LABELS], ensure_ascii=False)}\n```{more}"
    return f"{pipeline_usage(model, program, tag, imports, call)}\n\n{labels}"
