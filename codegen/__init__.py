"""Writes programs for PyTorch and Paddle, with the library that they carry."""
