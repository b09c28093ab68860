"""Fine-tune Wav2Vec2 on Intel Gaudi. The `gaudi-audio` command is the public interface."""

__all__: list[str] = []
