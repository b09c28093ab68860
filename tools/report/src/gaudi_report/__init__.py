"""Comparing and drawing finished runs. The command is `gaudi-report`."""

__all__: list[str] = []
