"""Models from PyTorch, through `torch.export`. It needs the extra `torch`."""
