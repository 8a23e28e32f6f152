"""The `.mlir` text form."""
