"""Makes the computing between two collectives a pure function, which `torch.compile` can take whole.

Equal regions share one function, so compiling does not take longer with the model's depth.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ...analysis.execution.views import is_elementwise, is_view
from ...core.sizes import Size, bounds, is_at_most
from ...dialects.dist.tensors import Spec
from ...dialects.opdef.operation import Op
from ...dialects.pd_op import AddNOp, CastOp, ConcatOp, FillInplaceOp, SquaredL2NormOp
from ...dialects.pir.module import specs_in
from .statements import LayerPart, Statement
from .syntax import (
    BREAK,
    Code,
    Function,
    Names,
    Outer,
    Temporary,
    call,
    code,
    deletion,
    leaves,
    listed,
    replaced,
    tensors_in,
    text,
)

_ONE_KERNEL = (AddNOp, CastOp, ConcatOp, FillInplaceOp, SquaredL2NormOp)


def _may_fuse(op: Op) -> bool:
    is_large = any(spec and spec.size not in (0, 1) for spec in specs_in([*op.operand_values, *op.results]))
    return is_large and not is_view(op) and not op.definition.is_product


def _is_worth_compiling(statements: Sequence[Statement]) -> bool:
    """Compiling takes seconds, so it must save a pass over memory: inside one op, or between two."""
    fusable: set[Temporary] = set()
    for statement in statements:
        op = statement.op
        follows_fusable = not fusable.isdisjoint(statement.reads)
        if _may_fuse(op):
            if follows_fusable or not (is_elementwise(op) or isinstance(op, _ONE_KERNEL)):
                return True
            fusable.update(statement.makes)
        elif follows_fusable and is_view(op):
            fusable.update(statement.makes)
    return False


def _may_follow(last: Statement, statement: Statement, anchors: Mapping[Op, Op]) -> bool:
    return last.is_pure and statement.is_pure and anchors.get(last.op) is anchors.get(statement.op)


def _runs(statements: Sequence[Statement], anchors: Mapping[Op, Op]) -> Iterator[list[Statement]]:
    """Each run is one impure statement, or some pure ones whose parameters can all be worked out before the first.

    The copies of one bucket, which have one of the `anchors`, are a run of their own.
    """
    run: list[Statement] = []
    made: set[Temporary] = set()
    for statement in statements:
        # A dropout's mask is such a parameter, and it may be drawn from a seed that is a tensor.
        needed_before = tensors_in(tuple(leaves(statement.nodes, Outer)))
        if run and not (_may_follow(run[-1], statement, anchors) and made.isdisjoint(needed_before)):
            yield run
            run = []
            made = set()
        run.append(statement)
        made.update(statement.makes)
    if run:
        yield run


class Regions:
    def __init__(self) -> None:
        self._carriers: dict[Size, Outer] = {}
        self.functions: list[Function] = []
        self._function_names = Names("region")
        self._name_of_form: dict[object, str] = {}
        # For each op that only copies into a bucket or out of one, the op that stands for the bucket.
        self.anchors: dict[Op, Op] = {}

    def outlined(self, part: LayerPart, shared: Collection[Temporary]) -> LayerPart:
        """The part with a call in the place of each region. `shared` are the tensors that other parts read."""
        last_reader = {tensor: statement for statement in part.statements for tensor in statement.reads}
        statements: list[Statement] = []
        for run in _runs(part.statements, self.anchors):
            if run[0].body:
                statements.append(self._loop(run[0], part))
                continue
            if not run[0].is_pure or not (run[0].op in self.anchors or _is_worth_compiling(run)):
                statements += run
                continue
            inside = set(run)
            made = [tensor for statement in run for tensor in statement.makes]
            results = [tensor for tensor in made if tensor in shared or last_reader.get(tensor, run[0]) not in inside]
            statements.append(self._call(run, part.stem, results))
        return part._replace(statements=statements)

    def _carried(self, size: Size) -> Code:
        """A compiled region takes a size as an empty tensor of that length, since it would take a number for fixed."""
        if is_at_most(size, -1):
            return code("(-{size})", size=self._carried(-size))
        if (least := bounds(size)[0]) < 0:
            return code("({size} - {shift})", size=self._carried(size - least), shift=-least)
        if size not in self._carriers:
            self._carriers[size] = Outer("size", None, call("rank.carrier", size))
        return call("len", self._carriers[size])

    def _varying(self, parameters: Sequence[Temporary | Outer]) -> Iterator[tuple[int, int]]:
        """The dimensions that have a symbolic size, each after the index of its parameter."""
        for index, parameter in enumerate(parameters):
            if isinstance(parameter, Outer) and parameter.stem == "size":
                yield index, 0
            elif isinstance(parameter.kind, Spec):
                for dim, size in enumerate(parameter.kind.shape):
                    if isinstance(size, Size):
                        yield index, dim

    def _function(
        self, statements: Sequence[Statement], stem: str, results: Sequence[Temporary], is_pure: bool
    ) -> tuple[str, tuple[Temporary | Outer, ...]]:
        """Its name and its arguments. It frees each tensor after its last use. Unless it is pure, it takes the rank."""
        nodes = [statement.nodes for statement in statements]
        if is_pure:
            nodes = [replaced(own, Size, self._carried) for own in nodes]
        mentions = [leaves(own, (Temporary, Outer)) for own in nodes]
        last_mention = {leaf: index for index, own in enumerate(mentions) for leaf in own}
        made = {tensor for statement in statements for tensor in statement.makes}
        parameters = tuple(leaf for leaf in last_mention if leaf not in made)
        body: list[Any] = []
        for index, statement in enumerate(statements):
            body += nodes[index]
            done = [leaf for leaf in dict.fromkeys(mentions[index]) if last_mention[leaf] == index]
            freed = [leaf for leaf in done if isinstance(leaf, Temporary) and leaf not in results]
            if freed and statement is not statements[-1]:
                body.append(deletion(freed))
        if results:
            body.append(code("return ({results})", results=listed(results)))

        function = Function("", parameters, tuple(body))
        if not is_pure:
            function = function._replace(parameters=("rank", *parameters))
        positions = {leaf: position for position, leaf in enumerate(last_mention)}
        form = (replaced(function, (Temporary, Outer), positions.__getitem__), *(leaf.kind for leaf in parameters))
        if form not in self._name_of_form:
            name = self._name_of_form[form] = self._function_names.new(stem)
            self.functions.append(replaced(function, (Temporary, Outer), Names().of)._replace(name=name))
        return self._name_of_form[form], parameters

    def _loop(self, loop: Statement, part: LayerPart) -> Statement:
        """One tile is a function, whose tensors are gone before the next tile begins."""
        body = self.outlined(part._replace(statements=loop.body), ()).statements
        name, parameters = self._function(body, f"{part.stem}_tile", (), is_pure=False)
        (block,) = loop.nodes
        return Statement(loop.op, [block._replace(body=(call(name, text("rank"), *parameters),))])

    def _call(self, statements: Sequence[Statement], stem: str, results: Sequence[Temporary]) -> Statement:
        name, parameters = self._function(statements, stem, results, is_pure=True)
        arguments = Code((BREAK, listed(parameters)))
        wanted = text(name)
        if varying := tuple(self._varying(parameters)):
            wanted = code("{name}, varying={varying}", name=wanted, varying=text(repr(varying)))
        updates = sum(statement.op.definition.is_optimizer for statement in statements)
        if updates > 1 or statements[0].op in self.anchors:
            wanted = code("{name}, side_by_side=True", name=wanted)
        value = code("rank.compiled({wanted})({arguments})", wanted=wanted, arguments=arguments)
        return Statement.assigning(statements[0].op, results, value, unpacks=False, is_pure=False)
