"""The IR: the dialects `dist`, `pd_op` and `pir`, and in `opdef` how ops are defined."""
