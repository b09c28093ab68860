"""Fine-tune Llama with LoRA on Intel Gaudi. The `gaudi-llm` command is the public interface."""

__all__: list[str] = []
