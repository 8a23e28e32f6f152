"""Writes a dense module as a folder of Paddle programs."""
