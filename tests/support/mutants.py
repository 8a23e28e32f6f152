"""Small random damage to a lowered program, of the kinds that a faulty pass would do."""

import random
import re
import warnings

from pir_opt import api

RELATIVES = [
    ("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    ("add_grad", "subtract_grad", "multiply_grad"),
    ("silu", "sigmoid", "relu", "tanh", "exp", "sin", "cos", "square", "sqrt", "rsqrt", "assign"),
    ("relu_grad", "tanh_grad", "sin_grad", "sigmoid_grad", "exp_grad", "square_grad"),
    ("softmax", "log_softmax"),
    ("max", "min", "mean"),
]
VALUE = re.compile(r"%[\w.]+")


def other_op(rng, lines, at):
    name = re.search(r"pd_op\.(\w+)", lines[at])[1]
    lines[at] = lines[at].replace(f"pd_op.{name}", "pd_op." + rng.choice(next(r for r in RELATIVES if name in r)), 1)


def other_number(rng, lines, at):
    """In an attribute, which may be an offset, a reduce type, a peer or a position in the schedule."""
    attributes = re.sub(r'"[^"]*"', lambda m: " " * len(m[0]), lines[at][: lines[at].rindex("}")])
    start, stop = rng.choice([m.span() for m in re.finditer(r"(?<![\w%.#])-?\d[\d.e+-]*|true|false", attributes)])
    old = lines[at][start:stop]
    if old in ("true", "false"):
        new = str(old == "false").lower()
    else:
        new = f"{float(old) * rng.choice([2, 0.5, 1.1, -1]) or 1.0:e}" if "." in old else int(old) + rng.choice([-1, 1])
    lines[at] = f"{lines[at][:start]}{new}{lines[at][stop:]}"


def other_axis(rng, lines, at):
    names = re.findall(r'"(\w+)"', re.search(r"#dist.group<.*", lines[at])[0])[:1] or ["dp"]
    lines[at] = lines[at].replace(f'"{names[0]}"', rng.choice(['"dp"', '"mp"']))


def other_operand(rng, lines, at):
    made, _, rest = lines[at].rpartition(" = ") if lines[at].count(" = ") == 1 else lines[at].partition(" = ")
    earlier = [value for line in lines[max(at - 12, 0) : at] for value in VALUE.findall(line)]
    start, stop = rng.choice([m.span() for m in VALUE.finditer(rest)])
    lines[at] = f"{made} = {rest[:start]}{rng.choice(earlier)}{rest[stop:]}"


def swapped_operands(rng, lines, at):
    lines[at] = re.sub(r"\((%[\w.]+), (%[\w.]+)", r"(\2, \1", lines[at], count=1)


def skipped(rng, lines, at):
    """Its readers take its first operand instead."""
    made, operands = (VALUE.findall(side) for side in lines.pop(at).split(" = ", 1))
    for index in range(at, len(lines)):
        lines[index] = re.sub(re.escape(made[0]) + r"(?![\w.])", operands[0], lines[index])


def moved(rng, lines, at):
    lines.insert(at + rng.choice([-3, -2, -1, 1, 2, 3]), lines.pop(at))


def repeated(rng, lines, at):
    made, rest = lines[at].split(" = ", 1)
    lines.insert(at, VALUE.sub(lambda m: f"%again_{m[0][1:]}", made) + " = " + rest)


DAMAGE = [*[other_op, other_number, other_operand, skipped] * 3, other_axis, swapped_operands, moved, repeated]
# Most faults of a compiler lie where it has added something.
ADDED = re.compile(r"reduce|gather|send|recv|exchange|slice|pad|scale|offset|where|add_\W|assign|schedule|program")


def mutants(lowered, seed, folder):
    """Yields programs that differ from `lowered` in one place and can still be read, each with what was done."""
    rng, original = random.Random(seed), api.to_text(lowered).splitlines()
    ops = [at for at, line in enumerate(original) if re.search(r"(pd_op|pir|dist)\.\w+", line)]
    added = [at for at in ops if ADDED.search(original[at])] or ops
    for _ in range(10_000):
        lines, damage, at = list(original), rng.choice(DAMAGE), rng.choice(rng.choice([ops, added]))
        try:
            damage(rng, lines, at)
        except (ValueError, IndexError, TypeError, StopIteration):
            continue
        if lines != original:
            (folder / "mutant.mlir").write_text("\n".join(lines))
            try:
                yield f"{damage.__name__} at line {at + 1}", api.load(folder / "mutant.mlir")
            except api.PirError:
                continue


def verdict(source, mutant):
    """Whether it is proved, and if so the fault that a run on numbers finds."""
    with warnings.catch_warnings(action="ignore"):
        try:
            api.check(source, mutant, prove=True)
        except api.PirError:
            return False, None
        try:
            api.check(source, mutant)
        except api.PirError as error:
            return True, error.message
    return True, None
