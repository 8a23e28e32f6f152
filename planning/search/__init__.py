"""`pir-plan`: the search for a whole layout. docs/planning.md has the method."""
