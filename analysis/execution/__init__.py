"""The order in which ops run, the buffers that they share, and which ranks meet."""
