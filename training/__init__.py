"""`parallelize`: a model, an optimizer and a checkpoint in, steps out. It needs PyTorch."""
