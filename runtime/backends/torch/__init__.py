"""Starts the ranks of an emitted PyTorch program."""
