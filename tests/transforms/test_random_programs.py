"""Random programs on random meshes, with random training passes, against one device."""

import pytest
from drawing import for_random

from pir_opt import api
from pir_opt.api import Mesh, Partial, Replicate, Shard

SHAPES = [{"dp": 2}, {"dp": 3}, {"dp": 4}, {"dp": 2, "mp": 2}, {"dp": 2, "mp": 3}, {"dp": 2, "mp": 1, "sp": 2}]


CLEAN_UPS = [api.CSE(), api.Canonicalize(), api.DCE()]


class RandomProgram:
    def __init__(self, rng, stages=1, partials=True):
        self.rng, self.partials = rng, partials
        mesh = Mesh.of(self.rng.choice(SHAPES))
        self.meshes = [mesh.shifted(stage * len(mesh.ranks)) for stage in range(stages)]
        self.b, self.count, self.weights = api.Builder(mesh), 0, []
        self.values = [self.leaf([self.size() for _ in range(self.rng.randint(2, 3))], weight=False)]

    def size(self):
        return self.rng.choice([1, 2, 3, 4, 5, 6, 8])

    def placements(self, ndim, partial=False):
        options = [
            Replicate(),
            *map(Shard, range(ndim)),
            *([Partial(self.rng.choice(["sum", "avg", "max"]))] if partial else []),
        ]
        return [self.rng.choice(options) for _ in self.b.mesh.shape]

    def leaf(self, shape, weight=True, partial=False):
        self.count += 1
        if not weight:
            return self.b.input(f"x{self.count}", shape, self.placements(len(shape), partial or self.partials))
        tied = [w for w in self.weights if list(w.shape) == list(shape)]
        if tied and self.rng.randrange(10) < 3:
            return self.rng.choice(tied)
        placements = self.placements(len(shape)) if self.rng.randrange(10) < 8 else None
        self.weights.append(self.b.parameter(f"w{self.count}", shape, placements))
        return self.weights[-1]

    def like(self, x):
        alike = [v for v in self.values if v.shape == x.shape[x.ndim - v.ndim :]]
        return (
            self.rng.choice(alike)
            if self.rng.randrange(10) < 6
            else self.leaf(x.shape[self.rng.randint(0, x.ndim) :], self.rng.randrange(10) < 7)
        )

    def step(self):
        b, rng = self.b, self.rng
        x = rng.choice(self.values[-3:])
        x = x if x.ndim else x.reshape(1, 1)
        axis = rng.randrange(x.ndim)
        options = [
            lambda: x + self.like(x),
            lambda: x - self.like(x),
            lambda: x * b.tanh(self.like(x)),
            lambda: b.add_n([x, x * 0.5, -x * 0.25]),
            lambda: x @ self.leaf([x.shape[-1], self.size()]),
            lambda: b.matmul(x, self.leaf([self.size(), x.shape[-1]]), transpose_y=True),
            lambda: rng.choice([b.tanh, b.sigmoid, b.gelu, b.silu, b.sin])(x),
            lambda: x * 0.5 + 1,
            lambda: b.scale_(x + 0.25, 0.5),
            lambda: rng.choice([b.softmax, b.log_softmax])(x, axis=axis),
            lambda: rng.choice([x.sum, x.mean])(axis, keepdims=rng.randrange(10) < 7),
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape(-1, x.shape[-1]) if x.ndim > 2 else x[:, None],
            lambda: x.reshape(x.shape[::-1]),
            lambda: b.concat([x, b.tanh(x)], axis) if x.shape[axis] < 7 else x[..., 1:] if x.shape[-1] > 1 else -x,
            lambda: rng.choice(x.split(2, axis)) if x.shape[axis] % 2 == 0 else b.cumsum(x, axis),
            lambda: b.layer_norm(x, self.leaf(x.shape[-1:]), self.leaf(x.shape[-1:]), epsilon=0.1),
            lambda: b.dropout(x, 0.25),
            # Its gradient needs the very bits of the maximum, whichever placements the sum takes.
            lambda: x.max(axis, keepdims=True) + self.leaf([], weight=False, partial=True),
            lambda: x.reshard(self.placements(x.ndim, self.partials)),
            lambda: x.reshard(self.placements(x.ndim)),
        ]
        self.values.append(rng.choice(options)())

    def build(self, as_loss):
        self.values.append(self.values[0] @ self.leaf([self.values[0].shape[-1], self.size()]))
        anchor, count = self.values[-1], self.rng.randint(5, 30)
        layers = [range(i * count // 4, (i + 1) * count // 4) for i in range(4)]
        for index, steps in enumerate(layers):
            mesh = self.meshes[index * len(self.meshes) // 4]
            if mesh is not self.b.mesh:
                self.b.mesh = mesh
                self.values = [value.reshard(self.placements(value.ndim)) for value in self.values[-2:]]
            with self.b.layer(f"layer_{index}", recompute=True):
                for _ in steps:
                    self.step()
        if as_loss:
            self.b.output("loss", self.b.add_n([(self.b.tanh(x) ** 2).mean() for x in (anchor, *self.values[-3:])]))
        for index, value in enumerate([] if as_loss else self.values[-3:]):
            self.b.output(f"y{index}", value)
        return self.b.build()


def some_of(rng, passes):
    return [one for one in passes if rng.randrange(5) < 3]


def assert_checks(source, lowered):
    assert not api.check(source, api.parse(api.to_text(lowered))).not_made


@pytest.mark.parametrize("stages", [1, 2])
@for_random(15)
def test_forward_program(stages, rng, tmp_path):
    source = RandomProgram(rng, stages).build(as_loss=False)
    lowered = api.transform(
        source, *some_of(rng, [*CLEAN_UPS, api.OptimizeCollectives()]), api.DistToDense(), *some_of(rng, CLEAN_UPS)
    )
    assert_checks(source, lowered)
    if rng.randrange(4) == 0:
        api.export_paddle(lowered, tmp_path)
        assert_checks(source, api.load(tmp_path))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("stages", [1, 2, 4])
@for_random(10)
def test_training_step(stages, rng):
    count = rng.randint(1, 4)
    optimizer = api.Optimizer(
        kind=rng.choice(["sgd", "momentum", "adam", "adamw"]), lr=0.05, epsilon=0.01, clip=rng.choice([None, 0.1])
    )
    mixed = [api.MasterWeights(dtype=rng.choice(["bf16", "f16"]))] if rng.randrange(3) == 1 else []
    source = api.transform(
        RandomProgram(rng, stages, partials=False).build(as_loss=True), api.Backward(), optimizer, *mixed
    )
    merging = rng.choice(
        [
            api.GradientMerge(steps=count),
            api.Pipeline(schedule=rng.choice(["gpipe", "1f1b", "zero-bubble"]), micro_batches=count),
        ]
    )
    passes = [
        api.Recompute(),
        api.Zero(stage=rng.randint(1, 3)),
        merging,
        api.Propagate(reset=True),
        api.OptimizeCollectives(),
    ]
    passes = [*some_of(rng, passes), *some_of(rng, [api.PruneRanks()]), api.DistToDense()]
    for one in some_of(rng, CLEAN_UPS):
        passes.insert(rng.randint(0, len(passes)), one)
    assert_checks(source, api.transform(source, *passes))
