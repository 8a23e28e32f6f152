"""What a dense program costs in time and memory."""
