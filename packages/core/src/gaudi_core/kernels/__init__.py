"""Kernels that several packages use, each beside its plain twin."""
