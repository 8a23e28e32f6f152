"""The ops that take more than an expression, by family. An emitted program imports them from `everything`.

Parameters are named as the op's operands, settings and attributes are, or as the emitter's `Arguments` lists them. No
function changes an operand, unless its name ends in an underscore or it is given `reuse`.
"""
