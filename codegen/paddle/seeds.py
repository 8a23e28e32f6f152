"""Seeds Paddle's random ops so that shards differ and copies agree.

A tensor is drawn whole and then sliced. A dropout, whose whole mask would be large, gets a seed for its tile.
"""

from __future__ import annotations

import zlib

from xdsl.ir import Block, SSAValue

from ...core.diagnostics import PirError
from ...dialects import pd_op
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.emit import Emitter
from ...dialects.opdef.operation import Op, replace_uses, spec_of, walk
from ...dialects.pir.module import body_ops, is_random, set_body
from ...transforms.dist_to_dense.steps import sliced

# An input that differs in each micro-batch, and is the same on all ranks.
STEP_SEED = "@random"
# Three seeds add up to a positive 32-bit integer.
_SEEDS = 1 << 29
_Dropout = pd_op.DropoutOp | pd_op.FusedDropoutAddOp
_Draw = pd_op.UniformOp | pd_op.GaussianOp | pd_op.TruncatedGaussianRandomOp


def _seed(*identity: object) -> int:
    return 1 + zlib.crc32(repr(identity).encode()) % (_SEEDS - 1)


def _draw_whole(b: Emitter, op: Op, identity: int, is_startup: bool) -> None:
    tile, shape = spec_of(op.results[0]), op.attr("rng_shape")
    if is_startup and not op.attr("seed", 0):
        # Stages run different startup programs, so the generator's state cannot be what makes a tied weight equal.
        op.set_attr("seed", _seed(identity))
        op.set_attr("add_run_seed", True)
    if shape is None:
        b.ops.append(op)
        return
    attrs = {name: op.attr(name) for name in op.attributes if not name.startswith("rng_") and name != "shape"}
    operands = [b.operand(op.definition.operands[0], shape), *op.operand_values[1:]] if op.operand_values else []
    whole = b.raw(op.name, operands, [tile.with_shape(shape)], attrs).results[0]
    replace_uses(op.results[0], sliced(b, whole, op.attr("rng_offset"), tile.shape))
    op.discard()


def seed_random_ops(block: Block, is_startup: bool) -> None:
    ops, b = body_ops(block), Emitter()
    random = [op for op in walk(ops) if op.definition.may_be_random and is_random(op) and not op.definition.forward]
    if not random:
        return
    step = None if is_startup else b.like(ops[0]).raw("pd_op.data", [], [Spec((1,), "int32")], {"name": STEP_SEED})

    def plus(base: SSAValue | None, *identity: object) -> SSAValue:
        constant = b.constant(_seed(*identity), "int32", (1,))
        return b.add(base, constant) if base else constant

    identities = {op: op.attr("rng_id", -1 - index) for index, op in enumerate(random)}
    for op in random:
        is_seedable = op.parent is block and isinstance(op, _Draw | _Dropout | pd_op.SeedOp)
        if not is_seedable and "rng_offset" in op.attributes:
            raise PirError(f"{op.name} is random and split, but Paddle would draw the same on every shard", op)
    for op in ops:
        b.like(op)
        if op in identities and isinstance(op, _Draw):
            _draw_whole(b, op, identities[op], is_startup)
        elif op in identities and isinstance(op, pd_op.SeedOp):
            replace_uses(op.results[0], plus(step and step.results[0], identities[op]))
            op.discard()
        else:
            if op in identities and isinstance(op, _Dropout):
                given, offset = op.operand("seed_tensor"), op.attr("rng_offset")
                if given is not None:
                    seed = plus(given, offset) if offset else given
                elif op.flag("fix_seed"):
                    seed = plus(None, op.attr("seed", 0), offset)
                else:
                    seed = plus(step and step.results[0], identities[op], offset)
                index = op.definition.operand_index["seed_tensor"]
                op.operands = [*op.operand_values[:index], seed, *op.operand_values[index + 1 :]]
            b.ops.append(op)
    set_body(block, b.ops)
