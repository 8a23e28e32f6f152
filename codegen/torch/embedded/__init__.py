"""Code that is copied into exported programs. It needs only PyTorch, and pir-opt itself never imports it."""
