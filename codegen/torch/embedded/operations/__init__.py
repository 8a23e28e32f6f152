"""The ops that take more than an expression, by family. A program gets those that it calls, in one namespace.

Parameters are named as the op's operands, settings and attributes are; `spellings.py` lists the other names. No
function changes an operand, unless its name ends in an underscore or it is given `reuse`.
"""
