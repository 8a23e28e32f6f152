"""How ops are defined, built and linked."""
