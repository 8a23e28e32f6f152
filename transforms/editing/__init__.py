"""How whole-program passes change a program: its normal form, its meshes and the editor."""
