"""Runs the programs that pir-opt emits. It needs only PyTorch, and imports nothing of the compiler.

`parallelize` and `pir-run` import it. An export holds a copy.
"""
