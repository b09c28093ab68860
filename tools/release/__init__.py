"""Releasing one package of the repository. docs/releasing.md is the manual."""
