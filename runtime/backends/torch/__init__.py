"""Readable PyTorch programs on `torch.distributed`. The files of `embedded/` become part of each."""
