"""Is a lowered program right?"""
