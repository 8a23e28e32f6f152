"""Writes a dense module as a PyTorch program."""
