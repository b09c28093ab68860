"""A simulated Intel Gaudi. The `gaudi-sim` command is the public interface."""

__all__: list[str] = []
