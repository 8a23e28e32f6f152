"""Makes each stretch of computing between two collectives a pure function, and equal stretches one function."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from ...analysis.execution.views import is_elementwise, is_view
from ...dialects.opdef.operation import Op
from ...dialects.pd_op import AddNOp, CastOp, ConcatOp, FillInplaceOp, SquaredL2NormOp
from ...dialects.pir.module import specs_in
from .loops import indented
from .values import LocalNames, Statement, Values, assignment, reference, references, substituted


def _may_fuse(op: Op) -> bool:
    is_large = any(spec and spec.size > 1 for spec in specs_in([*op.operand_values, *op.results]))
    return is_large and not is_view(op) and not op.definition.is_product


def _is_worth_compiling(statements: Sequence[Statement]) -> bool:
    """Compiling takes seconds, so it must save a pass over memory: inside one op, or between two."""
    fused: set[int] = set()
    for statement in statements:
        op, is_fed = statement.op, not fused.isdisjoint(references(statement.text))
        is_one_kernel = is_elementwise(op) or isinstance(
            op, AddNOp | CastOp | ConcatOp | FillInplaceOp | SquaredL2NormOp
        )
        if _may_fuse(op) and (is_fed or not is_one_kernel):
            return True
        if _may_fuse(op) or (is_fed and is_view(op)):
            fused.update(statement.makes)
    return False


class Stretches:
    def __init__(self, values: Values) -> None:
        self.values, self.functions = values, list[str]()
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()

    def gathered(self, statements: Sequence[Statement], stem: str, shared: Collection[int]) -> Iterator[Statement]:
        """Each stretch becomes one statement, a call. `shared` are the tensors that other runs read."""
        last = {number: s for s in statements for number in references(self.values.inlined(s.text))}
        for is_pure, group in itertools.groupby(statements, lambda statement: statement.is_pure):
            own = list(group)
            if is_pure and _is_worth_compiling(own):
                inside = set(map(id, own))
                made = (number for statement in own for number in statement.makes)
                yield self._call(
                    own, stem, [n for n in made if n in shared or (n in last and id(last[n]) not in inside)]
                )
            else:
                yield from own

    def _call(self, statements: Sequence[Statement], stem: str, results: Sequence[int]) -> Statement:
        made = {number for statement in statements for number in statement.makes}
        mentions = [list(dict.fromkeys([*references(s.text), *s.makes])) for s in statements]
        parameters = list({number: None for numbers in mentions for number in numbers if number not in made})
        last = {number: index for index, numbers in enumerate(mentions) for number in numbers}
        lines = [f"({',¶'.join(map(reference, parameters))}):"]
        for index, (statement, numbers) in enumerate(zip(statements, mentions)):
            targets = ["_" if number is None else reference(number) for number in statement.targets]
            lines.append(indented(assignment(targets, statement.unpacks, statement.text)))
            done = [n for n in numbers if last[n] == index and n not in results and not self.values[n].expression]
            lines += [f"    del {', '.join(map(reference, done))}"] if done and index < len(statements) - 1 else []
        lines += [f"    return ({',¶'.join(map(reference, results))})"] if results else []
        text, order = "\n".join(lines), {number: str(index) for index, number in enumerate(last)}
        key = substituted(text, lambda number: f"⟪{order[number]}⟫"), *(self.values[n].kind for n in parameters)
        if key not in self._names:
            self._counts[stem] += 1
            self._names[key] = f"{stem}_part{self._counts[stem]}"
            self.functions.append(f"def {self._names[key]}{substituted(text, LocalNames(self.values).__getitem__)}")
        call = f"rank.compiled({self._names[key]})(¶{',¶'.join(map(reference, parameters))})"
        return Statement(statements[0].op, call, tuple(results))
