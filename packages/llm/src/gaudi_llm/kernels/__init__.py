"""Llama's kernels, each beside its plain twin."""
