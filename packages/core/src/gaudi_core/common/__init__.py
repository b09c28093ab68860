"""Errors, notices, progress, atomic files, background threads and versions. Nothing here imports torch."""
