# `make reference` writes this file from the ops' definitions.
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from ..opdef.classes import Attributes, DefinedOp, Operand, ResultTypes
from .types import ListType as ListType
from .types import OpaqueType as OpaqueType
from .types import RawAttr as RawAttr

class AllToAllVOp(DefinedOp):
    """Sends each row of `x` to the member that holds its expert, and joins what arrives in the members' order."""

    ring_id: int
    experts_per_rank: int
    returns: bool
    rows: int | None
    out: OpResult
    x: SSAValue
    ids: SSAValue
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        *,
        ring_id: int = ...,
        experts_per_rank: int,
        returns: bool = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AttendedPositionsOp(DefinedOp):
    """The `queries`, the keys that they may see, and all positions in between."""

    causal: bool
    out: OpResult
    queries: SSAValue
    mask: SSAValue | None
    def __init__(
        self,
        queries: Operand,
        mask: Operand | None = ...,
        *,
        causal: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class BiasedExpertFfnOp(DefinedOp):
    """`expert_ffn` with a bias for its first product, which is [experts, parts, inner]."""

    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    first_expert: int
    rows: int | None
    out: OpResult
    x: SSAValue
    ids: SSAValue
    up: SSAValue
    down: SSAValue
    up_bias: SSAValue
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        up: Operand,
        down: Operand,
        up_bias: Operand,
        *,
        activation: str = ...,
        slope: float = ...,
        limit: float | None = ...,
        shift: float = ...,
        interleaved: bool = ...,
        first_expert: int = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class BiasedExpertFfnGradOp(DefinedOp):
    """The gradient of `biased_expert_ffn`."""

    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    first_expert: int
    rows: int | None
    x_grad: OpResult
    up_grad: OpResult
    down_grad: OpResult
    up_bias_grad: OpResult
    x: SSAValue
    ids: SSAValue
    up: SSAValue
    down: SSAValue
    up_bias: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        up: Operand,
        down: Operand,
        up_bias: Operand,
        out_grad: Operand,
        *,
        activation: str = ...,
        slope: float = ...,
        limit: float | None = ...,
        shift: float = ...,
        interleaved: bool = ...,
        first_expert: int = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CheckFiniteOp(DefinedOp):
    """Has the PyTorch runtime note `what` if `x`, which is computed from `sources`, is the first that is not finite."""

    what: str
    x: SSAValue
    sources: SSAValue | None
    def __init__(
        self,
        x: Operand,
        sources: Operand | Sequence[Operand] | None = ...,
        *,
        what: str,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CombineOp(DefinedOp):
    """Makes a list of its operands. A write to the list reaches them."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ExchangeOp(DefinedOp):
    """Each rank receives the boxes of its `dst` tile that its `src` tile lacks."""

    src: object
    dst: object
    def __init__(
        self,
        *inputs: Operand | Sequence[Operand],
        src: object,
        dst: object,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ExpertFfnOp(DefinedOp):
    """Takes each row of `x` through the expert that `ids` names. A negative id drops the row, which gives zeros."""

    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    first_expert: int
    rows: int | None
    out: OpResult
    x: SSAValue
    ids: SSAValue
    up: SSAValue
    down: SSAValue | None
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        up: Operand,
        down: Operand | None = ...,
        *,
        activation: str = ...,
        slope: float = ...,
        limit: float | None = ...,
        shift: float = ...,
        interleaved: bool = ...,
        first_expert: int = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ExpertFfnGradOp(DefinedOp):
    """The gradient of `expert_ffn`."""

    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    first_expert: int
    rows: int | None
    x_grad: OpResult
    up_grad: OpResult
    down_grad: OpResult
    x: SSAValue
    ids: SSAValue
    up: SSAValue
    down: SSAValue | None
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        up: Operand,
        down: Operand | None = ...,
        out_grad: Operand = ...,
        *,
        activation: str = ...,
        slope: float = ...,
        limit: float | None = ...,
        shift: float = ...,
        interleaved: bool = ...,
        first_expert: int = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ExpertFfnGradFromKeptOp(DefinedOp):
    """`expert_ffn_grad` in a dense program, which takes the first product from `expert_ffn_keeping`."""

    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    first_expert: int
    rows: int | None
    x_grad: OpResult
    up_grad: OpResult
    down_grad: OpResult
    up_bias_grad: OpResult
    x: SSAValue
    ids: SSAValue
    up: SSAValue
    down: SSAValue
    out_grad: SSAValue
    kept: SSAValue
    up_bias: SSAValue | None
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        up: Operand,
        down: Operand,
        out_grad: Operand,
        kept: Operand,
        up_bias: Operand | None = ...,
        *,
        activation: str = ...,
        slope: float = ...,
        limit: float | None = ...,
        shift: float = ...,
        interleaved: bool = ...,
        first_expert: int = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ExpertFfnKeepingOp(DefinedOp):
    """`expert_ffn` in a dense program, which also yields its first product: unbiased, and in the experts' order."""

    activation: str
    slope: float
    limit: float | None
    shift: float
    interleaved: bool
    first_expert: int
    rows: int | None
    out: OpResult
    kept: OpResult
    x: SSAValue
    ids: SSAValue
    up: SSAValue
    down: SSAValue
    up_bias: SSAValue | None
    def __init__(
        self,
        x: Operand,
        ids: Operand,
        up: Operand,
        down: Operand,
        up_bias: Operand | None = ...,
        *,
        activation: str = ...,
        slope: float = ...,
        limit: float | None = ...,
        shift: float = ...,
        interleaved: bool = ...,
        first_expert: int = ...,
        rows: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FetchOp(DefinedOp):
    """Starts a copy to the device, of a result of `pir.offload` or of a variable that is marked `on_host`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class Float8ScaleOp(DefinedOp):
    """The largest magnitude along `axes`, or 1e-12 if that is more, over `largest`. Those dimensions get size 1."""

    axes: tuple[int, ...]
    largest: float
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        axes: Sequence[int],
        largest: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GegluOp(DefinedOp):
    """`gelu(x) * y`. Its gradient works the activation out again, so that is not kept."""

    approximate: bool
    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        *,
        approximate: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GegluGradOp(DefinedOp):
    """The gradient of `geglu`."""

    approximate: bool
    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        out_grad: Operand,
        *,
        approximate: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class HandOverInplaceOp(DefinedOp):
    """Writes `grad * scale` to `kept`, which is placed like the weight. It stands where an update would."""

    scale: float
    kept_out: OpResult
    param: SSAValue
    grad: SSAValue
    kept: SSAValue
    def __init__(
        self,
        param: Operand,
        grad: Operand,
        kept: Operand,
        *,
        scale: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class KeywordArgumentOp(DefinedOp):
    """A keyword argument of Paddle's top block: a variable, found by `name`."""

    name_: str
    out: OpResult
    def __init__(self, *, name: str, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LinearCrossEntropyOp(DefinedOp):
    """The cross-entropy of `label` with the logits `(x weight + bias) * logit_scale`, for each row or `summed`."""

    transpose_y: bool
    logit_scale: float
    soft_cap: float | None
    ignore_index: int
    label_smoothing: float
    summed: bool
    loss: OpResult
    log_sum: OpResult
    x_slope: OpResult
    weight_slope: OpResult
    bias_slope: OpResult
    x: SSAValue
    weight: SSAValue
    bias: SSAValue | None
    label: SSAValue
    def __init__(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = ...,
        label: Operand = ...,
        *,
        transpose_y: bool = ...,
        logit_scale: float = ...,
        soft_cap: float | None = ...,
        ignore_index: int = ...,
        label_smoothing: float = ...,
        summed: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class LinearCrossEntropyGradOp(DefinedOp):
    """The gradient of `linear_cross_entropy`."""

    transpose_y: bool
    logit_scale: float
    soft_cap: float | None
    ignore_index: int
    label_smoothing: float
    summed: bool
    start_index: int
    vocab_size: int | None
    x_grad: OpResult
    weight_grad: OpResult
    bias_grad: OpResult
    x: SSAValue
    weight: SSAValue
    bias: SSAValue | None
    label: SSAValue
    log_sum: SSAValue
    loss_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = ...,
        label: Operand = ...,
        log_sum: Operand = ...,
        loss_grad: Operand = ...,
        *,
        transpose_y: bool = ...,
        logit_scale: float = ...,
        soft_cap: float | None = ...,
        ignore_index: int = ...,
        label_smoothing: float = ...,
        summed: bool = ...,
        start_index: int = ...,
        vocab_size: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class LivePlacesOp(DefinedOp):
    """For each rank's slots, their places among all positions of its rows. No place comes twice."""

    ranks: int
    places: OpResult
    live: SSAValue
    fed: SSAValue | None
    def __init__(
        self,
        live: Operand,
        fed: Operand | None = ...,
        *,
        ranks: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MomentumDirectionInplaceOp(DefinedOp):
    """Moves `velocity` towards `grad` by `1 - mu`, unless `skip_update` holds, and yields a step's direction."""

    mu: float
    use_nesterov: bool
    velocity_out: OpResult
    direction: OpResult
    param: SSAValue
    grad: SSAValue
    velocity: SSAValue
    skip_update: SSAValue | None
    def __init__(
        self,
        param: Operand,
        grad: Operand,
        velocity: Operand,
        skip_update: Operand | None = ...,
        *,
        mu: float = ...,
        use_nesterov: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class NullOp(DefinedOp):
    """Stands for an optional operand that is left out."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class OffloadOp(DefinedOp):
    """Starts a copy to the host's pinned memory. Only `pir.fetch` can read that."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class OrthogonalizeOp(DefinedOp):
    """Brings the singular values of each matrix of a stack near 1, by `steps` of Newton and Schulz's iteration."""

    steps: int
    coefficients: tuple[float, ...]
    epsilon: float
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        steps: int = ...,
        coefficients: Sequence[float] = ...,
        epsilon: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class PackOp(DefinedOp):
    """For each slot, what `x` holds at its place. `axes` are the dimensions of the rows and the positions."""

    axes: tuple[int, ...]
    out: OpResult
    x: SSAValue
    live: SSAValue
    places: SSAValue
    def __init__(
        self,
        x: Operand,
        live: Operand,
        places: Operand,
        *,
        axes: Sequence[int] = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ParameterOp(DefinedOp):
    """A variable that lives from step to step."""

    parameter_name: str
    out: OpResult
    def __init__(self, *, parameter_name: str, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class PickedPositionsOp(DefinedOp):
    """In each row, the positions that this row of `indices` names."""

    shape: tuple[int, ...]
    out: OpResult
    indices: SSAValue
    def __init__(
        self, indices: Operand, *, shape: Sequence[int], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ProgramOp(DefinedOp):
    """Holds the program that the listed `ranks` run. `jobs` is its schedule, and `rings` its concrete groups."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class QuantizeOp(DefinedOp):
    """`x / scale`, rounded to the nearest number of the 8-bit `format`. The gradient passes straight through."""

    format: str
    out: OpResult
    x: SSAValue
    scale: SSAValue
    def __init__(
        self, x: Operand, scale: Operand, *, format: str = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class RepackOp(DefinedOp):
    """Takes a packed tensor to the slots of another set, whose rows are a slice of its own that begins at `start`."""

    axes: tuple[int, ...]
    start: int
    out: OpResult
    x: SSAValue
    live: SSAValue
    places: SSAValue
    new_live: SSAValue
    new_places: SSAValue
    def __init__(
        self,
        x: Operand,
        live: Operand,
        places: Operand,
        new_live: Operand,
        new_places: Operand,
        *,
        axes: Sequence[int] = ...,
        start: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class RotateOp(DefinedOp):
    """Moves the entries of `axis` on by `shift`, in a circle. Where it is split, whole tiles go to other ranks."""

    axis: int
    shift: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, axis: int, shift: int, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ScaledMatmulOp(DefinedOp):
    """The product of two quantized tensors and their scales, in `dtype`. `y` is a matrix."""

    transpose_x: bool
    transpose_y: bool
    dtype: str
    out: OpResult
    x: SSAValue
    y: SSAValue
    x_scale: SSAValue
    y_scale: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        x_scale: Operand,
        y_scale: Operand,
        *,
        transpose_x: bool = ...,
        transpose_y: bool = ...,
        dtype: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ScheduleOp(DefinedOp):
    """Says that a step has `micro_batches` micro-batches and one update. `order` lists each of `stages`' jobs."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SegmentsOp(DefinedOp):
    """The mask for attention on slots, under which a live query sees the live keys of its own padded row."""

    out: OpResult
    live: SSAValue
    places: SSAValue
    mask: SSAValue | None
    live_keys: SSAValue | None
    places_of_keys: SSAValue | None
    def __init__(
        self,
        live: Operand,
        places: Operand,
        mask: Operand | None = ...,
        live_keys: Operand | None = ...,
        places_of_keys: Operand | None = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SetParameterOp(DefinedOp):
    """Gives a variable its value."""

    parameter_name: str
    x: SSAValue
    def __init__(
        self, x: Operand, *, parameter_name: str, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ShadowOutputOp(DefinedOp):
    """Names an output. In a startup program, it gives a variable its value."""

    output_name: str
    x: SSAValue
    def __init__(
        self, x: Operand, *, output_name: str, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ShiftedPositionsOp(DefinedOp):
    """The positions `x` of a slice that begins at `start`, in the rows of `length` that it is cut from."""

    start: int
    length: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, start: int = ..., length: int, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SliceOp(DefinedOp):
    """Yields one member of a list."""

    index: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand | Sequence[Operand], *, index: int, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SoftmaxPartsOp(DefinedOp):
    """What `linear_cross_entropy` needs of a tile of the vocabulary, for each row."""

    transpose_y: bool
    logit_scale: float
    soft_cap: float | None
    ignore_index: int
    label_smoothing: float
    start_index: int
    vocab_size: int | None
    top: OpResult
    total: OpResult
    picked: OpResult
    x: SSAValue
    weight: SSAValue
    bias: SSAValue | None
    label: SSAValue
    def __init__(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = ...,
        label: Operand = ...,
        *,
        transpose_y: bool = ...,
        logit_scale: float = ...,
        soft_cap: float | None = ...,
        ignore_index: int = ...,
        label_smoothing: float = ...,
        start_index: int = ...,
        vocab_size: int | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SplitOp(DefinedOp):
    """Yields each member of a list."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class StartupOp(DefinedOp):
    """Holds the startup program, which runs once and sets the variables."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TiledOp(DefinedOp):
    """Runs its region in at most `count` pieces. In each, it sees a piece of each operand, cut along `dims`."""

    count: int
    dims: tuple[int, ...]
    def __init__(
        self,
        *inputs: Operand | Sequence[Operand],
        count: int,
        dims: Sequence[int],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class UnequalPositionsOp(DefinedOp):
    """The positions at which `x` is not `number`. It has an element for each position of all rows, or of one."""

    number: float
    shape: tuple[int, ...]
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        number: float = ...,
        shape: Sequence[int],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class UnpackOp(DefinedOp):
    """The padded rows of a packed tensor. A position that is not live holds another's values, or with `zeros` zeros."""

    axes: tuple[int, ...]
    zeros: bool
    out: OpResult
    x: SSAValue
    live: SSAValue
    places: SSAValue
    def __init__(
        self,
        x: Operand,
        live: Operand,
        places: Operand,
        *,
        axes: Sequence[int] = ...,
        zeros: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class WaitOp(DefinedOp):
    """Waits for an op with `async_op`, which has only started. Nothing else may read its result."""

    out: OpResult
    x: SSAValue
    source: SSAValue | None
    def __init__(
        self, x: Operand, source: Operand | None = ..., *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class WriteBackInplaceOp(DefinedOp):
    """Starts to write a fetched copy over its variable. `started` has no elements, and is there for the `pir.wait`."""

    started: OpResult
    variable_out: OpResult
    x: SSAValue
    variable: SSAValue
    def __init__(
        self, x: Operand, variable: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class YieldOp(DefinedOp):
    """Ends a region of `if` or `while`. It is Paddle's `cf.yield`."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...
