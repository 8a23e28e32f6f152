"""What a pass is, and how passes and patterns are run."""
