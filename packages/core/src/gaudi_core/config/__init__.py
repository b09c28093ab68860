"""Typed arguments and their parsing, `GaudiConfig`, the DeepSpeed file and the bridge's variables. No torch."""
