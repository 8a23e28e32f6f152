"""Training in Paddle's executor: the exported folder, the script in it, and its launcher."""
