"""Where tensors and ops can be placed, and how a tensor moves between placements."""
