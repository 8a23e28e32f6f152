"""Paddle's text, JSON, folders of per-rank programs and live models."""
