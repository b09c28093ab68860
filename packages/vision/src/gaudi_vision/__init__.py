"""Fine-tune ViT and Swin on Intel Gaudi. The `gaudi-vision` command is the public interface."""

__all__: list[str] = []
