"""Llama LoRA fine-tuning. The `gaudi-llm` command is the interface."""

__all__: list[str] = []
