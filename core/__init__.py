"""What knows no IR: diagnostics, reading and replacing files, units, interning and caching."""
