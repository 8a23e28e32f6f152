# `make reference` writes this file from the ops' definitions.
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from ..dist import Group
from ..opdef.classes import Attributes, DefinedOp, Operand, ResultTypes

class AbsOp(DefinedOp):
    """The absolute value."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AbsInplaceOp(DefinedOp):
    """`abs`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AbsGradOp(DefinedOp):
    """The gradient of `abs`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class AdamInplaceOp(DefinedOp):
    """A step of Adam. It changes nothing if `skip_update` holds."""

    lazy_mode: bool
    min_row_size_to_use_multithread: int
    multi_precision: bool
    use_global_beta_pow: bool
    amsgrad: bool
    param_out: OpResult
    moment1_out: OpResult
    moment2_out: OpResult
    moment2_max_out: OpResult
    beta1_pow_out: OpResult
    beta2_pow_out: OpResult
    master_param_out: OpResult
    param: SSAValue
    grad: SSAValue
    learning_rate: SSAValue
    moment1: SSAValue
    moment2: SSAValue
    moment2_max: SSAValue | None
    beta1_pow: SSAValue
    beta2_pow: SSAValue
    master_param: SSAValue | None
    skip_update: SSAValue | None
    beta1: SSAValue
    beta2: SSAValue
    epsilon: SSAValue
    def __init__(
        self,
        param: Operand,
        grad: Operand,
        learning_rate: Operand,
        moment1: Operand,
        moment2: Operand,
        moment2_max: Operand | None = ...,
        beta1_pow: Operand = ...,
        beta2_pow: Operand = ...,
        master_param: Operand | None = ...,
        skip_update: Operand | None = ...,
        beta1: Operand | float = ...,
        beta2: Operand | float = ...,
        epsilon: Operand | float = ...,
        *,
        lazy_mode: bool = ...,
        min_row_size_to_use_multithread: int = ...,
        multi_precision: bool = ...,
        use_global_beta_pow: bool = ...,
        amsgrad: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AdamwInplaceOp(DefinedOp):
    """A step of Adam that, with `with_decay`, first shrinks the parameter by `coeff` times the learning rate."""

    lr_ratio: float
    coeff: float
    with_decay: bool
    lazy_mode: bool
    min_row_size_to_use_multithread: int
    multi_precision: bool
    use_global_beta_pow: bool
    amsgrad: bool
    param_out: OpResult
    moment1_out: OpResult
    moment2_out: OpResult
    moment2_max_out: OpResult
    beta1_pow_out: OpResult
    beta2_pow_out: OpResult
    master_param_out: OpResult
    param: SSAValue
    grad: SSAValue
    learning_rate: SSAValue
    moment1: SSAValue
    moment2: SSAValue
    moment2_max: SSAValue | None
    beta1_pow: SSAValue
    beta2_pow: SSAValue
    master_param: SSAValue | None
    skip_update: SSAValue | None
    beta1: SSAValue
    beta2: SSAValue
    epsilon: SSAValue
    def __init__(
        self,
        param: Operand,
        grad: Operand,
        learning_rate: Operand,
        moment1: Operand,
        moment2: Operand,
        moment2_max: Operand | None = ...,
        beta1_pow: Operand = ...,
        beta2_pow: Operand = ...,
        master_param: Operand | None = ...,
        skip_update: Operand | None = ...,
        beta1: Operand | float = ...,
        beta2: Operand | float = ...,
        epsilon: Operand | float = ...,
        *,
        lr_ratio: float = ...,
        coeff: float = ...,
        with_decay: bool = ...,
        lazy_mode: bool = ...,
        min_row_size_to_use_multithread: int = ...,
        multi_precision: bool = ...,
        use_global_beta_pow: bool = ...,
        amsgrad: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AddOp(DefinedOp):
    """`x + y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AddInplaceOp(DefinedOp):
    """`add`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AddGradOp(DefinedOp):
    """The gradient of `add`."""

    axis: int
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
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AddNOp(DefinedOp):
    """The sum of a list of tensors of one shape."""

    out: OpResult
    inputs: SSAValue
    def __init__(
        self, inputs: Operand | Sequence[Operand], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class AddNInplaceOp(DefinedOp):
    """`add_n`. Its operands are left as they are."""

    out: OpResult
    inputs: SSAValue
    def __init__(
        self, inputs: Operand | Sequence[Operand], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class AllOp(DefinedOp):
    """Whether every element over `axis` is nonzero."""

    axis: tuple[int, ...]
    keepdim: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        axis: Sequence[int] = ...,
        keepdim: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AllGatherOp(DefinedOp):
    """Joins the `nranks` operands along dimension 0."""

    ring_id: int
    nranks: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        nranks: int,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AllReduceOp(DefinedOp):
    """Every rank gets the reduction of all operands. `reduce_type` counts sum, max, min, prod, avg, any, all."""

    ring_id: int
    reduce_type: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        reduce_type: int = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AllReduceInplaceOp(DefinedOp):
    """`all_reduce`, written over its first operand."""

    ring_id: int
    reduce_type: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        reduce_type: int = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AllToAllOp(DefinedOp):
    """Sends the i-th equal part of dimension 0 to the i-th rank, and joins what arrives."""

    ring_id: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AnyOp(DefinedOp):
    """Whether any element over `axis` is nonzero."""

    axis: tuple[int, ...]
    keepdim: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        axis: Sequence[int] = ...,
        keepdim: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ArangeOp(DefinedOp):
    """The numbers from `start` up to `end`, in steps of `step`."""

    dtype: str | None
    place: str
    out: OpResult
    start: SSAValue
    end: SSAValue
    step: SSAValue
    def __init__(
        self,
        start: Operand | float,
        end: Operand | float,
        step: Operand | float,
        *,
        dtype: str | None = ...,
        place: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ArgmaxOp(DefinedOp):
    """The index of the first largest element along `axis`, or of all with `flatten`."""

    keepdims: bool
    flatten: bool
    dtype: str
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | int,
        *,
        keepdims: bool = ...,
        flatten: bool = ...,
        dtype: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ArgminOp(DefinedOp):
    """The index of the first smallest element along `axis`, or of all with `flatten`."""

    keepdims: bool
    flatten: bool
    dtype: str
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | int,
        *,
        keepdims: bool = ...,
        flatten: bool = ...,
        dtype: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ArgsortOp(DefinedOp):
    """Sorts along `axis`, and says where each element came from. Equal ones keep their order, and NaN is largest."""

    axis: int
    descending: bool
    stable: bool
    out: OpResult
    indices: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        axis: int = ...,
        descending: bool = ...,
        stable: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ArgsortGradOp(DefinedOp):
    """The gradient of `argsort`."""

    axis: int
    descending: bool
    stable: bool
    x_grad: OpResult
    indices: SSAValue
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        indices: Operand,
        x: Operand,
        out_grad: Operand,
        *,
        axis: int = ...,
        descending: bool = ...,
        stable: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AssignOp(DefinedOp):
    """A copy of `x`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AssignInplaceOp(DefinedOp):
    """`assign`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AssignGradOp(DefinedOp):
    """The gradient of `assign`."""

    x_grad: OpResult
    out_grad: SSAValue
    def __init__(self, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AssignOutInplaceOp(DefinedOp):
    """Copies `x` into `output`."""

    out: OpResult
    x: SSAValue
    output: SSAValue
    def __init__(
        self, x: Operand, output: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class AssignValueOp(DefinedOp):
    """A tensor whose elements are listed in `values`."""

    shape: tuple[int, ...] | None
    dtype: str | None
    place: str
    values: tuple[float, ...]
    out: OpResult
    def __init__(
        self,
        *,
        shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
        place: str = ...,
        values: Sequence[float],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AssignValueInplaceOp(DefinedOp):
    """Overwrites `output` with the elements listed in `values`."""

    shape: tuple[int, ...] | None
    dtype: str | None
    place: str
    values: tuple[float, ...]
    out: OpResult
    output: SSAValue
    def __init__(
        self,
        output: Operand,
        *,
        shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
        place: str = ...,
        values: Sequence[float],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class AtanOp(DefinedOp):
    """The inverse tangent."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class AtanGradOp(DefinedOp):
    """The gradient of `atan`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class BitwiseAndOp(DefinedOp):
    """`x & y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class BitwiseLeftShiftOp(DefinedOp):
    """`x << y`. A count out of range shifts all bits out."""

    is_arithmetic: bool
    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        *,
        is_arithmetic: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class BitwiseNotOp(DefinedOp):
    """`~x`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class BitwiseOrOp(DefinedOp):
    """The bits that are set in `x` or in `y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class BitwiseRightShiftOp(DefinedOp):
    """`x >> y`. With `is_arithmetic`, the sign is kept."""

    is_arithmetic: bool
    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        *,
        is_arithmetic: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class BitwiseXorOp(DefinedOp):
    """`x ^ y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class BroadcastOp(DefinedOp):
    """Every rank gets the operand of the ring's member `root`."""

    ring_id: int
    root: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        root: int = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class BroadcastInplaceOp(DefinedOp):
    """`broadcast`, written over its first operand."""

    ring_id: int
    root: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        root: int = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllgatherOp(DefinedOp):
    """The older name of `all_gather`."""

    ring_id: int
    nranks: int
    use_calc_stream: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        nranks: int,
        use_calc_stream: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceAvgOp(DefinedOp):
    """The older name of `all_reduce` by avg."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceAvgInplaceOp(DefinedOp):
    """`c_allreduce_avg`, written over its first operand."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceMaxOp(DefinedOp):
    """The older name of `all_reduce` by max."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceMaxInplaceOp(DefinedOp):
    """`c_allreduce_max`, written over its first operand."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceMinOp(DefinedOp):
    """The older name of `all_reduce` by min."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceMinInplaceOp(DefinedOp):
    """`c_allreduce_min`, written over its first operand."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceProdOp(DefinedOp):
    """The older name of `all_reduce` by prod."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceProdInplaceOp(DefinedOp):
    """`c_allreduce_prod`, written over its first operand."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceSumOp(DefinedOp):
    """The older name of `all_reduce` by sum."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CAllreduceSumInplaceOp(DefinedOp):
    """`c_allreduce_sum`, written over its first operand."""

    ring_id: int
    use_calc_stream: bool
    use_model_parallel: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        use_model_parallel: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CEmbeddingOp(DefinedOp):
    """`embedding` in the part of a table that begins at row `start_index`. Ids outside that part give zeros."""

    start_index: int
    vocab_size: int
    out: OpResult
    weight: SSAValue
    x: SSAValue
    def __init__(
        self,
        weight: Operand,
        x: Operand,
        *,
        start_index: int = ...,
        vocab_size: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CEmbeddingGradOp(DefinedOp):
    """The gradient of `c_embedding`."""

    start_index: int
    weight_grad: OpResult
    weight: SSAValue
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        weight: Operand,
        x: Operand,
        out_grad: Operand,
        *,
        start_index: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CReducescatterOp(DefinedOp):
    """The older name of `reduce_scatter`."""

    ring_id: int
    nranks: int
    use_calc_stream: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        nranks: int,
        use_calc_stream: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CSoftmaxWithCrossEntropyOp(DefinedOp):
    """`cross_entropy_with_softmax` over the last dimension. Lowering sets `rank`, `nranks` and the ring."""

    ignore_index: int
    ring_id: int
    rank: int
    nranks: int
    softmax: OpResult
    loss: OpResult
    input: SSAValue
    label: SSAValue
    def __init__(
        self,
        input: Operand,
        label: Operand,
        *,
        ignore_index: int = ...,
        ring_id: int = ...,
        rank: int = ...,
        nranks: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CastOp(DefinedOp):
    """`x` as `dtype`. With `master_grad_cast`, a partial gradient is widened before it is reduced."""

    dtype: str
    master_grad_cast: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        dtype: str,
        master_grad_cast: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CastInplaceOp(DefinedOp):
    """`cast`, written over its first operand."""

    dtype: str
    master_grad_cast: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        dtype: str,
        master_grad_cast: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CeilOp(DefinedOp):
    """Rounds up. Its gradient is 0."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class CeilGradOp(DefinedOp):
    """The gradient of `ceil`."""

    x_grad: OpResult
    out_grad: SSAValue
    def __init__(self, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class CheckFiniteAndUnscaleInplaceOp(DefinedOp):
    """Divides each tensor by `scale`, in place, and tells whether any element is infinite or NaN."""

    out: OpResult
    found_infinite: OpResult
    x: SSAValue
    scale: SSAValue
    def __init__(
        self,
        x: Operand | Sequence[Operand],
        scale: Operand,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ClipOp(DefinedOp):
    """`x`, limited to the range from `min` to `max`."""

    out: OpResult
    x: SSAValue
    min: SSAValue
    max: SSAValue
    def __init__(
        self,
        x: Operand,
        min: Operand | float,
        max: Operand | float,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ClipInplaceOp(DefinedOp):
    """`clip`, written over its first operand."""

    out: OpResult
    x: SSAValue
    min: SSAValue
    max: SSAValue
    def __init__(
        self,
        x: Operand,
        min: Operand | float,
        max: Operand | float,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ClipGradOp(DefinedOp):
    """The gradient of `clip`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    min: SSAValue
    max: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        min: Operand | float,
        max: Operand | float,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ConcatOp(DefinedOp):
    """Joins tensors end to end along `axis`."""

    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand | Sequence[Operand],
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ConcatGradOp(DefinedOp):
    """The gradient of `concat`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand | Sequence[Operand],
        out_grad: Operand,
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class Conv2dOp(DefinedOp):
    """Slides `filter`, of shape [outputs, inputs / groups, height, width], over images."""

    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    padding_algorithm: str
    dilations: tuple[int, ...]
    groups: int
    data_format: str
    out: OpResult
    input: SSAValue
    filter: SSAValue
    def __init__(
        self,
        input: Operand,
        filter: Operand,
        *,
        strides: Sequence[int] = ...,
        paddings: Sequence[int] = ...,
        padding_algorithm: str = ...,
        dilations: Sequence[int] = ...,
        groups: int = ...,
        data_format: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class Conv2dGradOp(DefinedOp):
    """The gradient of `conv2d`."""

    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    padding_algorithm: str
    dilations: tuple[int, ...]
    groups: int
    data_format: str
    input_grad: OpResult
    filter_grad: OpResult
    input: SSAValue
    filter: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        input: Operand,
        filter: Operand,
        out_grad: Operand,
        *,
        strides: Sequence[int] = ...,
        paddings: Sequence[int] = ...,
        padding_algorithm: str = ...,
        dilations: Sequence[int] = ...,
        groups: int = ...,
        data_format: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CosOp(DefinedOp):
    """The cosine."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class CosInplaceOp(DefinedOp):
    """`cos`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class CosGradOp(DefinedOp):
    """The gradient of `cos`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class CrossEntropyWithSoftmaxOp(DefinedOp):
    """The softmax along `axis` and its cross entropy with `label`: a class or, if `soft_label`, a distribution."""

    soft_label: bool
    use_softmax: bool
    numeric_stable_mode: bool
    ignore_index: int
    axis: int
    softmax: OpResult
    loss: OpResult
    input: SSAValue
    label: SSAValue
    def __init__(
        self,
        input: Operand,
        label: Operand,
        *,
        soft_label: bool = ...,
        use_softmax: bool = ...,
        numeric_stable_mode: bool = ...,
        ignore_index: int = ...,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CrossEntropyWithSoftmaxGradOp(DefinedOp):
    """The gradient of `cross_entropy_with_softmax`."""

    soft_label: bool
    use_softmax: bool
    numeric_stable_mode: bool
    ignore_index: int
    axis: int
    input_grad: OpResult
    label: SSAValue
    softmax: SSAValue
    loss_grad: SSAValue
    def __init__(
        self,
        label: Operand,
        softmax: Operand,
        loss_grad: Operand,
        *,
        soft_label: bool = ...,
        use_softmax: bool = ...,
        numeric_stable_mode: bool = ...,
        ignore_index: int = ...,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CumsumOp(DefinedOp):
    """The running sum along `axis`, or along the flattened tensor with `flatten`."""

    flatten: bool
    exclusive: bool
    reverse: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | int,
        *,
        flatten: bool = ...,
        exclusive: bool = ...,
        reverse: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CumsumInplaceOp(DefinedOp):
    """`cumsum`, written over its first operand."""

    flatten: bool
    exclusive: bool
    reverse: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | int,
        *,
        flatten: bool = ...,
        exclusive: bool = ...,
        reverse: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class CumsumGradOp(DefinedOp):
    """The gradient of `cumsum`."""

    flatten: bool
    exclusive: bool
    reverse: bool
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        axis: Operand | int,
        *,
        flatten: bool = ...,
        exclusive: bool = ...,
        reverse: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class DataOp(DefinedOp):
    """An input that is fed for each micro-batch or, if it is `persistable`, a variable."""

    shape: tuple[int, ...] | None
    dtype: str | None
    place: str
    name_: str
    out: OpResult
    def __init__(
        self,
        *,
        shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
        place: str = ...,
        name: str,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class DivideOp(DefinedOp):
    """`x / y`. Integers round towards zero."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class DivideInplaceOp(DefinedOp):
    """`divide`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class DivideGradOp(DefinedOp):
    """The gradient of `divide`."""

    axis: int
    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        out: Operand,
        out_grad: Operand,
        *,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class DropoutOp(DefinedOp):
    """Zeroes each element with probability `p`. `mode` says whether training or inference makes up for it."""

    is_test: bool
    mode: str
    seed: int
    fix_seed: bool
    out: OpResult
    mask: OpResult
    x: SSAValue
    seed_tensor: SSAValue | None
    p: SSAValue
    def __init__(
        self,
        x: Operand,
        seed_tensor: Operand | None = ...,
        p: Operand | float = ...,
        *,
        is_test: bool = ...,
        mode: str = ...,
        seed: int = ...,
        fix_seed: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class DropoutGradOp(DefinedOp):
    """The gradient of `dropout`."""

    is_test: bool
    mode: str
    x_grad: OpResult
    mask: SSAValue | None
    out_grad: SSAValue
    p: SSAValue
    def __init__(
        self,
        mask: Operand | None = ...,
        out_grad: Operand = ...,
        p: Operand | float = ...,
        *,
        is_test: bool = ...,
        mode: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ElementwisePowOp(DefinedOp):
    """`x` to the power of the tensor `y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ElementwisePowGradOp(DefinedOp):
    """The gradient of `elementwise_pow`."""

    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, y: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class EmbeddingOp(DefinedOp):
    """The rows of `weight` that `x` names. The id `padding_idx` gives zeros."""

    padding_idx: int
    sparse: bool
    out: OpResult
    x: SSAValue
    weight: SSAValue
    def __init__(
        self,
        x: Operand,
        weight: Operand,
        *,
        padding_idx: int = ...,
        sparse: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class EmbeddingGradOp(DefinedOp):
    """The gradient of `embedding`."""

    padding_idx: int
    weight_grad: OpResult
    x: SSAValue
    weight: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        weight: Operand,
        out_grad: Operand,
        *,
        padding_idx: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class EqualOp(DefinedOp):
    """`x == y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class EqualInplaceOp(DefinedOp):
    """`equal`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ErfOp(DefinedOp):
    """The error function."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ErfInplaceOp(DefinedOp):
    """`erf`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ErfGradOp(DefinedOp):
    """The gradient of `erf`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ErfcOp(DefinedOp):
    """`1 - erf(x)`, precise also where that is tiny."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ErfcGradOp(DefinedOp):
    """The gradient of `erfc`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ExpOp(DefinedOp):
    """`e` to the power of `x`. Integers give float32."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ExpInplaceOp(DefinedOp):
    """`exp`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ExpGradOp(DefinedOp):
    """The gradient of `exp`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ExpandOp(DefinedOp):
    """Broadcasts to `shape`, in which -1 keeps a size."""

    out: OpResult
    x: SSAValue
    shape: SSAValue
    def __init__(
        self, x: Operand, shape: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ExpandGradOp(DefinedOp):
    """The gradient of `expand`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    shape: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        shape: Operand | Sequence[int],
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class Expm1Op(DefinedOp):
    """`exp(x) - 1`, precise near 0."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class Expm1GradOp(DefinedOp):
    """The gradient of `expm1`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class FetchOp(DefinedOp):
    """Names an output, in a saved model."""

    col: int
    name_: str
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, col: int = ..., name: str, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class FillInplaceOp(DefinedOp):
    """Sets every element of `x` to `value`, in place."""

    out: OpResult
    x: SSAValue
    value: SSAValue
    def __init__(
        self, x: Operand, value: Operand | float, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class FlashAttnOp(DefinedOp):
    """`softmax(q k' * softmax_scale + attn_mask) v`, on tensors of shape [batch, sequence, heads, width]."""

    dropout: float
    causal: bool
    return_softmax: bool
    is_test: bool
    rng_name: str
    softmax_scale: float | None
    window_size_left: int
    window_size_right: int
    query_offset: int | None
    soft_cap: float | None
    mask_value: float | None
    in_blocks: bool
    has_sink: bool
    sequences: int
    out: OpResult
    softmax: OpResult
    softmax_lse: OpResult
    seed_offset: OpResult
    q: SSAValue
    k: SSAValue
    v: SSAValue
    fixed_seed_offset: SSAValue | None
    attn_mask: SSAValue | None
    def __init__(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        fixed_seed_offset: Operand | None = ...,
        attn_mask: Operand | None = ...,
        *,
        dropout: float = ...,
        causal: bool = ...,
        return_softmax: bool = ...,
        is_test: bool = ...,
        rng_name: str = ...,
        softmax_scale: float | None = ...,
        window_size_left: int = ...,
        window_size_right: int = ...,
        query_offset: int | None = ...,
        soft_cap: float | None = ...,
        mask_value: float | None = ...,
        in_blocks: bool = ...,
        has_sink: bool = ...,
        sequences: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FlashAttnGradOp(DefinedOp):
    """The gradient of `flash_attn`."""

    dropout: float
    causal: bool
    softmax_scale: float | None
    window_size_left: int
    window_size_right: int
    query_offset: int | None
    soft_cap: float | None
    mask_value: float | None
    in_blocks: bool
    has_sink: bool
    sequences: int
    q_grad: OpResult
    k_grad: OpResult
    v_grad: OpResult
    q: SSAValue
    k: SSAValue
    v: SSAValue
    out: SSAValue
    softmax_lse: SSAValue
    seed_offset: SSAValue
    attn_mask: SSAValue | None
    out_grad: SSAValue
    def __init__(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        out: Operand,
        softmax_lse: Operand,
        seed_offset: Operand,
        attn_mask: Operand | None = ...,
        out_grad: Operand = ...,
        *,
        dropout: float = ...,
        causal: bool = ...,
        softmax_scale: float | None = ...,
        window_size_left: int = ...,
        window_size_right: int = ...,
        query_offset: int | None = ...,
        soft_cap: float | None = ...,
        mask_value: float | None = ...,
        in_blocks: bool = ...,
        has_sink: bool = ...,
        sequences: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FlattenOp(DefinedOp):
    """Merges the dimensions from `start_axis` to `stop_axis`, inclusive."""

    start_axis: int
    stop_axis: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        start_axis: int = ...,
        stop_axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FlattenInplaceOp(DefinedOp):
    """`flatten`, written over its first operand."""

    start_axis: int
    stop_axis: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        start_axis: int = ...,
        stop_axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FlattenGradOp(DefinedOp):
    """The gradient of `flatten`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class FloorOp(DefinedOp):
    """Rounds down. Its gradient is 0."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class FloorGradOp(DefinedOp):
    """The gradient of `floor`."""

    x_grad: OpResult
    out_grad: SSAValue
    def __init__(self, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class FmodOp(DefinedOp):
    """The exact remainder of `x / y` rounded towards zero. Paddle gets it exact only for quotients below 2 ** 29."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class FmodGradOp(DefinedOp):
    """The gradient of `fmod`."""

    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, y: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class FullOp(DefinedOp):
    """A tensor filled with `value`."""

    shape: tuple[int, ...] | None
    dtype: str | None
    place: str
    value: float
    out: OpResult
    def __init__(
        self,
        *,
        shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
        place: str = ...,
        value: float,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FullIntArrayOp(DefinedOp):
    """A vector of integers, such as a shape or a list of axes."""

    value: tuple[int, ...]
    dtype: str | None
    place: str
    out: OpResult
    def __init__(
        self,
        *,
        value: Sequence[int],
        dtype: str | None = ...,
        place: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FullLikeOp(DefinedOp):
    """A tensor of the operand's shape, filled with `value`."""

    dtype: str | None
    place: str
    out: OpResult
    x: SSAValue
    value: SSAValue
    def __init__(
        self,
        x: Operand,
        value: Operand | float,
        *,
        dtype: str | None = ...,
        place: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FullWithTensorOp(DefinedOp):
    """A tensor filled with the one element of `value`."""

    dtype: str | None
    out: OpResult
    value: SSAValue
    shape: SSAValue
    def __init__(
        self,
        value: Operand,
        shape: Operand | Sequence[int],
        *,
        dtype: str | None = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FusedDropoutAddOp(DefinedOp):
    """`dropout(x) + y`. It keeps no mask: the gradient draws it again from `seed_offset`."""

    p: float
    is_test: bool
    mode: str
    seed: int
    fix_seed: bool
    out: OpResult
    seed_offset: OpResult
    x: SSAValue
    y: SSAValue
    seed_tensor: SSAValue | None
    def __init__(
        self,
        x: Operand,
        y: Operand,
        seed_tensor: Operand | None = ...,
        *,
        p: float,
        is_test: bool = ...,
        mode: str = ...,
        seed: int = ...,
        fix_seed: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FusedDropoutAddGradOp(DefinedOp):
    """The gradient of `fused_dropout_add`."""

    p: float
    is_test: bool
    mode: str
    fix_seed: bool
    x_grad: OpResult
    y_grad: OpResult
    seed_offset: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        seed_offset: Operand,
        out_grad: Operand,
        *,
        p: float,
        is_test: bool = ...,
        mode: str = ...,
        fix_seed: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FusedRotaryPositionEmbeddingOp(DefinedOp):
    """Rotates pairs of each head's elements by their position: neighbours in the neox style, or else the two halves."""

    use_neox_rotary_style: bool
    time_major: bool
    rotary_emb_base: float
    out_q: OpResult
    out_k: OpResult
    out_v: OpResult
    q: SSAValue
    k: SSAValue | None
    v: SSAValue | None
    sin: SSAValue | None
    cos: SSAValue | None
    position_ids: SSAValue | None
    def __init__(
        self,
        q: Operand,
        k: Operand | None = ...,
        v: Operand | None = ...,
        sin: Operand | None = ...,
        cos: Operand | None = ...,
        position_ids: Operand | None = ...,
        *,
        use_neox_rotary_style: bool = ...,
        time_major: bool = ...,
        rotary_emb_base: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class FusedRotaryPositionEmbeddingGradOp(DefinedOp):
    """The gradient of `fused_rotary_position_embedding`."""

    use_neox_rotary_style: bool
    time_major: bool
    rotary_emb_base: float
    q_grad: OpResult
    k_grad: OpResult
    v_grad: OpResult
    sin: SSAValue | None
    cos: SSAValue | None
    position_ids: SSAValue | None
    out_q_grad: SSAValue
    out_k_grad: SSAValue | None
    out_v_grad: SSAValue | None
    def __init__(
        self,
        sin: Operand | None = ...,
        cos: Operand | None = ...,
        position_ids: Operand | None = ...,
        out_q_grad: Operand = ...,
        out_k_grad: Operand | None = ...,
        out_v_grad: Operand | None = ...,
        *,
        use_neox_rotary_style: bool = ...,
        time_major: bool = ...,
        rotary_emb_base: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GatherOp(DefinedOp):
    """The entries at `index` along `axis`. An index of rank 0 drops that dimension."""

    out: OpResult
    x: SSAValue
    index: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        index: Operand,
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GatherGradOp(DefinedOp):
    """The gradient of `gather`."""

    x_grad: OpResult
    x: SSAValue
    index: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        index: Operand,
        out_grad: Operand,
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GaussianOp(DefinedOp):
    """Normally distributed numbers. A nonzero `seed` gives the same ones in every step."""

    mean: float
    std: float
    seed: int
    dtype: str | None
    place: str
    out: OpResult
    shape: SSAValue
    def __init__(
        self,
        shape: Operand | Sequence[int],
        *,
        mean: float = ...,
        std: float = ...,
        seed: int = ...,
        dtype: str | None = ...,
        place: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GeluOp(DefinedOp):
    """`x` times the normal distribution function of `x`, or with `approximate` its `tanh` form."""

    approximate: bool
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, approximate: bool = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class GeluGradOp(DefinedOp):
    """The gradient of `gelu`."""

    approximate: bool
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        *,
        approximate: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class GreaterEqualOp(DefinedOp):
    """`x >= y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class GreaterEqualInplaceOp(DefinedOp):
    """`greater_equal`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class GreaterThanOp(DefinedOp):
    """`x > y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class GreaterThanInplaceOp(DefinedOp):
    """`greater_than`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class HypotOp(DefinedOp):
    """`sqrt(x * x + y * y)`, without overflow. Its gradient at the origin is 0."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class HypotGradOp(DefinedOp):
    """The gradient of `hypot`."""

    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        out: Operand,
        out_grad: Operand,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class IfOp(DefinedOp):
    """Runs its first region if the operand is true, and its second otherwise."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class IncrementInplaceOp(DefinedOp):
    """Adds `value` to `x`, in place."""

    value: float
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, value: float = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class IsfiniteOp(DefinedOp):
    """Whether `x` is neither infinite nor NaN."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class IsinfOp(DefinedOp):
    """Whether `x` is infinite."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class IsnanOp(DefinedOp):
    """Whether `x` is NaN."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LayerNormOp(DefinedOp):
    """Gives the dimensions from `begin_norm_axis` on mean 0 and variance 1, then applies `scale` and `bias`."""

    epsilon: float
    begin_norm_axis: int
    out: OpResult
    mean: OpResult
    variance: OpResult
    x: SSAValue
    scale: SSAValue | None
    bias: SSAValue | None
    def __init__(
        self,
        x: Operand,
        scale: Operand | None = ...,
        bias: Operand | None = ...,
        *,
        epsilon: float = ...,
        begin_norm_axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class LayerNormGradOp(DefinedOp):
    """The gradient of `layer_norm`."""

    epsilon: float
    begin_norm_axis: int
    x_grad: OpResult
    scale_grad: OpResult
    bias_grad: OpResult
    x: SSAValue
    scale: SSAValue | None
    bias: SSAValue | None
    mean: SSAValue
    variance: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        scale: Operand | None = ...,
        bias: Operand | None = ...,
        mean: Operand = ...,
        variance: Operand = ...,
        out_grad: Operand = ...,
        *,
        epsilon: float = ...,
        begin_norm_axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class LessEqualOp(DefinedOp):
    """`x <= y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LessEqualInplaceOp(DefinedOp):
    """`less_equal`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LessThanOp(DefinedOp):
    """`x < y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LessThanInplaceOp(DefinedOp):
    """`less_than`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogOp(DefinedOp):
    """The natural logarithm. Integers give float32."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class Log1pOp(DefinedOp):
    """`log(1 + x)`, precise near 0."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class Log1pGradOp(DefinedOp):
    """The gradient of `log1p`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class LogInplaceOp(DefinedOp):
    """`log`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogGradOp(DefinedOp):
    """The gradient of `log`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class LogSoftmaxOp(DefinedOp):
    """The logarithm of `softmax`."""

    axis: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, axis: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class LogSoftmaxGradOp(DefinedOp):
    """The gradient of `log_softmax`."""

    axis: int
    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        out: Operand,
        out_grad: Operand,
        *,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class LogicalAndOp(DefinedOp):
    """Whether both `x` and `y` are nonzero."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalAndInplaceOp(DefinedOp):
    """`logical_and`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalNotOp(DefinedOp):
    """Whether `x` is zero."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalNotInplaceOp(DefinedOp):
    """`logical_not`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalOrOp(DefinedOp):
    """Whether `x` or `y` is nonzero."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalOrInplaceOp(DefinedOp):
    """`logical_or`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalXorOp(DefinedOp):
    """Whether exactly one of `x` and `y` is nonzero."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class LogicalXorInplaceOp(DefinedOp):
    """`logical_xor`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class MatmulOp(DefinedOp):
    """A matrix product over the last two dimensions. The others broadcast."""

    transpose_x: bool
    transpose_y: bool
    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand,
        *,
        transpose_x: bool = ...,
        transpose_y: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MatmulGradOp(DefinedOp):
    """The gradient of `matmul`."""

    transpose_x: bool
    transpose_y: bool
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
        transpose_x: bool = ...,
        transpose_y: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MaxOp(DefinedOp):
    """The largest element over `axis`."""

    keepdim: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MaxGradOp(DefinedOp):
    """The gradient of `max`."""

    keepdim: bool
    reduce_all: bool
    x_grad: OpResult
    x: SSAValue
    out: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        reduce_all: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MaximumOp(DefinedOp):
    """The larger of `x` and `y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class MaximumGradOp(DefinedOp):
    """The gradient of `maximum`."""

    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, y: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class MeanOp(DefinedOp):
    """The mean over `axis`, or over everything if it is empty."""

    keepdim: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MeanGradOp(DefinedOp):
    """The gradient of `mean`."""

    keepdim: bool
    reduce_all: bool
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        reduce_all: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MemcpyOp(DefinedOp):
    """A copy of `x` on another device."""

    dst_place_type: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, dst_place_type: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class MinOp(DefinedOp):
    """The smallest element over `axis`."""

    keepdim: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MinGradOp(DefinedOp):
    """The gradient of `min`."""

    keepdim: bool
    reduce_all: bool
    x_grad: OpResult
    x: SSAValue
    out: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        reduce_all: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MinimumOp(DefinedOp):
    """The smaller of `x` and `y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class MinimumGradOp(DefinedOp):
    """The gradient of `minimum`."""

    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, y: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class MomentumInplaceOp(DefinedOp):
    """A step of gradient descent with momentum `mu`, optionally Nesterov's and with L2 decay."""

    mu: float
    use_nesterov: bool
    regularization_method: str
    regularization_coeff: float
    multi_precision: bool
    rescale_grad: float
    param_out: OpResult
    velocity_out: OpResult
    master_param_out: OpResult
    param: SSAValue
    grad: SSAValue
    velocity: SSAValue
    learning_rate: SSAValue
    master_param: SSAValue | None
    def __init__(
        self,
        param: Operand,
        grad: Operand,
        velocity: Operand,
        learning_rate: Operand,
        master_param: Operand | None = ...,
        *,
        mu: float = ...,
        use_nesterov: bool = ...,
        regularization_method: str = ...,
        regularization_coeff: float = ...,
        multi_precision: bool = ...,
        rescale_grad: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class MultiplyOp(DefinedOp):
    """`x * y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class MultiplyInplaceOp(DefinedOp):
    """`multiply`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class MultiplyGradOp(DefinedOp):
    """The gradient of `multiply`."""

    axis: int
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
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class NotEqualOp(DefinedOp):
    """`x != y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class NotEqualInplaceOp(DefinedOp):
    """`not_equal`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class OneHotOp(DefinedOp):
    """Adds a last dimension of `num_classes` float32 entries, which is 1 at each index and 0 elsewhere."""

    out: OpResult
    x: SSAValue
    num_classes: SSAValue
    def __init__(
        self, x: Operand, num_classes: Operand | int, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class PRecvOp(DefinedOp):
    """Another name for `recv_v2`."""

    ring_id: int
    use_calc_stream: bool
    peer: int
    dynamic_shape: bool
    out_shape: tuple[int, ...] | None
    dtype: str | None
    out: OpResult
    def __init__(
        self,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        peer: int = ...,
        dynamic_shape: bool = ...,
        out_shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class PSendOp(DefinedOp):
    """Another name for `send_v2`."""

    ring_id: int
    use_calc_stream: bool
    peer: int
    dynamic_shape: bool
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        peer: int = ...,
        dynamic_shape: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class PadOp(DefinedOp):
    """Surrounds the tensor with `pad_value`. `paddings` has a count before and one after for each dimension."""

    paddings: tuple[int, ...]
    out: OpResult
    x: SSAValue
    pad_value: SSAValue
    def __init__(
        self,
        x: Operand,
        pad_value: Operand | float,
        *,
        paddings: Sequence[int],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class PadGradOp(DefinedOp):
    """The gradient of `pad`."""

    paddings: tuple[int, ...]
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    pad_value: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        pad_value: Operand | float,
        *,
        paddings: Sequence[int],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class PowOp(DefinedOp):
    """`x` to the power of the number `y`. For integers, `y` is rounded towards zero."""

    y: float
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, y: float = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class PowInplaceOp(DefinedOp):
    """`pow`, written over its first operand."""

    y: float
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, y: float = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class PowGradOp(DefinedOp):
    """The gradient of `pow`."""

    y: float
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, y: float = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ProdOp(DefinedOp):
    """The product over `axis`, or over everything if it is empty or with `reduce_all`."""

    keepdim: bool
    reduce_all: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        reduce_all: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ProdGradOp(DefinedOp):
    """The gradient of `prod`."""

    keepdim: bool
    reduce_all: bool
    x_grad: OpResult
    x: SSAValue
    out: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        reduce_all: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class PutAlongAxisOp(DefinedOp):
    """`arr`, with `values` at `indices` along `axis`. Of two that are assigned, the later stays."""

    axis: int
    reduce: str
    include_self: bool
    out: OpResult
    arr: SSAValue
    indices: SSAValue
    values: SSAValue
    def __init__(
        self,
        arr: Operand,
        indices: Operand,
        values: Operand,
        *,
        axis: int,
        reduce: str = ...,
        include_self: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ReciprocalOp(DefinedOp):
    """`1 / x`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ReciprocalInplaceOp(DefinedOp):
    """`reciprocal`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ReciprocalGradOp(DefinedOp):
    """The gradient of `reciprocal`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class RectifyOp(DefinedOp):
    """`max(x, 0)`. Unlike `relu`, it passes a NaN on."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class RectifyGradOp(DefinedOp):
    """The gradient of `rectify`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class RecvV2Op(DefinedOp):
    """Receives a tensor."""

    ring_id: int
    use_calc_stream: bool
    peer: int
    dynamic_shape: bool
    out_shape: tuple[int, ...] | None
    dtype: str | None
    out: OpResult
    def __init__(
        self,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        peer: int = ...,
        dynamic_shape: bool = ...,
        out_shape: Sequence[int] | None = ...,
        dtype: str | None = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ReduceScatterOp(DefinedOp):
    """Sums the `nranks` operands, and gives each rank its equal part of dimension 0."""

    ring_id: int
    nranks: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        nranks: int,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ReluOp(DefinedOp):
    """`max(x, 0)`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ReluInplaceOp(DefinedOp):
    """`relu`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ReluGradOp(DefinedOp):
    """The gradient of `relu`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ReshapeOp(DefinedOp):
    """The same elements in another shape, in which 0 copies a size and -1 takes what is left."""

    out: OpResult
    x: SSAValue
    shape: SSAValue
    def __init__(
        self, x: Operand, shape: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ReshapeInplaceOp(DefinedOp):
    """`reshape`, written over its first operand."""

    out: OpResult
    x: SSAValue
    shape: SSAValue
    def __init__(
        self, x: Operand, shape: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ReshapeGradOp(DefinedOp):
    """The gradient of `reshape`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class RmsNormOp(DefinedOp):
    """Divides the last dimensions, of `normalized_shape`, by their root mean square, then applies `scale`."""

    normalized_shape: tuple[int, ...]
    epsilon: float
    y: OpResult
    invvar: OpResult
    x: SSAValue
    scale: SSAValue | None
    def __init__(
        self,
        x: Operand,
        scale: Operand | None = ...,
        *,
        normalized_shape: Sequence[int] = ...,
        epsilon: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class RmsNormGradOp(DefinedOp):
    """The gradient of `rms_norm`."""

    normalized_shape: tuple[int, ...]
    epsilon: float
    x_grad: OpResult
    scale_grad: OpResult
    x: SSAValue
    scale: SSAValue | None
    invvar: SSAValue
    y_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        scale: Operand | None = ...,
        invvar: Operand = ...,
        y_grad: Operand = ...,
        *,
        normalized_shape: Sequence[int] = ...,
        epsilon: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class RsqrtOp(DefinedOp):
    """`1 / sqrt(x)`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class RsqrtInplaceOp(DefinedOp):
    """`rsqrt`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class RsqrtGradOp(DefinedOp):
    """The gradient of `rsqrt`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class ScaleOp(DefinedOp):
    """`x * scale + bias`, or `(x + bias) * scale` without `bias_after_scale`."""

    bias: float
    bias_after_scale: bool
    out: OpResult
    x: SSAValue
    scale: SSAValue
    def __init__(
        self,
        x: Operand,
        scale: Operand | float,
        *,
        bias: float = ...,
        bias_after_scale: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ScaleInplaceOp(DefinedOp):
    """`scale`, written over its first operand."""

    bias: float
    bias_after_scale: bool
    out: OpResult
    x: SSAValue
    scale: SSAValue
    def __init__(
        self,
        x: Operand,
        scale: Operand | float,
        *,
        bias: float = ...,
        bias_after_scale: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SeedOp(DefinedOp):
    """A seed for `dropout`: the attribute `seed` or, if that is 0, a new one in each step."""

    seed: int
    deterministic: bool
    rng_name: str
    force_cpu: bool
    out: OpResult
    def __init__(
        self,
        *,
        seed: int = ...,
        deterministic: bool = ...,
        rng_name: str = ...,
        force_cpu: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SendV2Op(DefinedOp):
    """Sends a tensor, and waits until the peer receives it."""

    ring_id: int
    use_calc_stream: bool
    peer: int
    dynamic_shape: bool
    x: SSAValue
    def __init__(
        self,
        x: Operand,
        *,
        ring_id: int = ...,
        use_calc_stream: bool = ...,
        peer: int = ...,
        dynamic_shape: bool = ...,
        group: Group = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SetValueOp(DefinedOp):
    """`set_value_with_tensor` with the constant `values`, of `shape`."""

    axes: tuple[int, ...]
    decrease_axes: tuple[int, ...]
    none_axes: tuple[int, ...]
    shape: tuple[int, ...]
    values: tuple[float, ...]
    out: OpResult
    x: SSAValue
    starts: SSAValue
    ends: SSAValue
    steps: SSAValue
    def __init__(
        self,
        x: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        steps: Operand | Sequence[int],
        *,
        axes: Sequence[int] = ...,
        decrease_axes: Sequence[int] = ...,
        none_axes: Sequence[int] = ...,
        shape: Sequence[int],
        values: Sequence[float],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SetValueInplaceOp(DefinedOp):
    """`set_value`, written over its first operand."""

    axes: tuple[int, ...]
    decrease_axes: tuple[int, ...]
    none_axes: tuple[int, ...]
    shape: tuple[int, ...]
    values: tuple[float, ...]
    out: OpResult
    x: SSAValue
    starts: SSAValue
    ends: SSAValue
    steps: SSAValue
    def __init__(
        self,
        x: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        steps: Operand | Sequence[int],
        *,
        axes: Sequence[int] = ...,
        decrease_axes: Sequence[int] = ...,
        none_axes: Sequence[int] = ...,
        shape: Sequence[int],
        values: Sequence[float],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SetValueWithTensorOp(DefinedOp):
    """`x`, with `values` broadcast over a strided slice. With no `axes`, that is all of `x`."""

    axes: tuple[int, ...]
    decrease_axes: tuple[int, ...]
    none_axes: tuple[int, ...]
    out: OpResult
    x: SSAValue
    values: SSAValue
    starts: SSAValue
    ends: SSAValue
    steps: SSAValue
    def __init__(
        self,
        x: Operand,
        values: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        steps: Operand | Sequence[int],
        *,
        axes: Sequence[int] = ...,
        decrease_axes: Sequence[int] = ...,
        none_axes: Sequence[int] = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SetValueWithTensorInplaceOp(DefinedOp):
    """`set_value_with_tensor`, written over its first operand."""

    axes: tuple[int, ...]
    decrease_axes: tuple[int, ...]
    none_axes: tuple[int, ...]
    out: OpResult
    x: SSAValue
    values: SSAValue
    starts: SSAValue
    ends: SSAValue
    steps: SSAValue
    def __init__(
        self,
        x: Operand,
        values: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        steps: Operand | Sequence[int],
        *,
        axes: Sequence[int] = ...,
        decrease_axes: Sequence[int] = ...,
        none_axes: Sequence[int] = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SgdInplaceOp(DefinedOp):
    """A step of gradient descent. With `multi_precision`, it updates `master_param` and rounds that to `param`."""

    multi_precision: bool
    param_out: OpResult
    master_param_out: OpResult
    param: SSAValue
    learning_rate: SSAValue
    grad: SSAValue
    master_param: SSAValue | None
    def __init__(
        self,
        param: Operand,
        learning_rate: Operand,
        grad: Operand,
        master_param: Operand | None = ...,
        *,
        multi_precision: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class ShapeOp(DefinedOp):
    """The tensor's global shape, as int32."""

    out: OpResult
    input: SSAValue
    def __init__(self, input: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class Shape64Op(DefinedOp):
    """The tensor's global shape, as int64."""

    out: OpResult
    input: SSAValue
    def __init__(self, input: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class ShareDataInplaceOp(DefinedOp):
    """Another name for the buffer of `x`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SigmoidOp(DefinedOp):
    """`1 / (1 + exp(-x))`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SigmoidInplaceOp(DefinedOp):
    """`sigmoid`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SigmoidGradOp(DefinedOp):
    """The gradient of `sigmoid`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SiluOp(DefinedOp):
    """`x * sigmoid(x)`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SiluInplaceOp(DefinedOp):
    """`silu`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SiluGradOp(DefinedOp):
    """The gradient of `silu`."""

    x_grad: OpResult
    x: SSAValue
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SinOp(DefinedOp):
    """The sine."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SinInplaceOp(DefinedOp):
    """`sin`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SinGradOp(DefinedOp):
    """The gradient of `sin`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SliceOp(DefinedOp):
    """The range from `starts` to `ends` on each of `axes`, as in Python. `decrease_axis` drops dimensions."""

    axes: tuple[int, ...]
    infer_flags: tuple[int, ...]
    decrease_axis: tuple[int, ...]
    out: OpResult
    input: SSAValue
    starts: SSAValue
    ends: SSAValue
    def __init__(
        self,
        input: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        *,
        axes: Sequence[int],
        infer_flags: Sequence[int] = ...,
        decrease_axis: Sequence[int] = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SliceGradOp(DefinedOp):
    """The gradient of `slice`."""

    axes: tuple[int, ...]
    infer_flags: tuple[int, ...]
    decrease_axis: tuple[int, ...]
    input_grad: OpResult
    input: SSAValue
    out_grad: SSAValue
    starts: SSAValue
    ends: SSAValue
    def __init__(
        self,
        input: Operand,
        out_grad: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        *,
        axes: Sequence[int],
        infer_flags: Sequence[int] = ...,
        decrease_axis: Sequence[int] = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SoftmaxOp(DefinedOp):
    """Exponentials that are scaled to sum to 1 along `axis`."""

    axis: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, axis: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SoftmaxGradOp(DefinedOp):
    """The gradient of `softmax`."""

    axis: int
    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        out: Operand,
        out_grad: Operand,
        *,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SplitOp(DefinedOp):
    """Cuts along `axis` into pieces of the sizes in `sections`, where -1 takes what is left."""

    out: OpResult
    x: SSAValue
    sections: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        sections: Operand | Sequence[int],
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SplitGradOp(DefinedOp):
    """The gradient of `split`."""

    x_grad: OpResult
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        out_grad: Operand | Sequence[Operand],
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SplitWithNumOp(DefinedOp):
    """Cuts along `axis` into `num` equal pieces."""

    num: int
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self, x: Operand, axis: Operand | int, *, num: int, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SplitWithNumGradOp(DefinedOp):
    """The gradient of `split_with_num`."""

    x_grad: OpResult
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        out_grad: Operand | Sequence[Operand],
        axis: Operand | int,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SqrtOp(DefinedOp):
    """The square root."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SqrtInplaceOp(DefinedOp):
    """`sqrt`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SqrtGradOp(DefinedOp):
    """The gradient of `sqrt`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SquareOp(DefinedOp):
    """`x * x`."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SquareInplaceOp(DefinedOp):
    """`square`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SquareGradOp(DefinedOp):
    """The gradient of `square`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SquaredL2NormOp(DefinedOp):
    """The sum of the squares of all elements, with shape [1]."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SquaredL2NormGradOp(DefinedOp):
    """The gradient of `squared_l2_norm`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self, x: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SqueezeOp(DefinedOp):
    """Drops the dimensions in `axis` that have size 1, or all such dimensions if `axis` is empty."""

    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self, x: Operand, axis: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SqueezeInplaceOp(DefinedOp):
    """`squeeze`, written over its first operand."""

    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self, x: Operand, axis: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SqueezeGradOp(DefinedOp):
    """The gradient of `squeeze`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class StackOp(DefinedOp):
    """Joins tensors of one shape along a new dimension."""

    axis: int
    out: OpResult
    x: SSAValue
    def __init__(
        self,
        x: Operand | Sequence[Operand],
        *,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class StackGradOp(DefinedOp):
    """The gradient of `stack`."""

    axis: int
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand | Sequence[Operand],
        out_grad: Operand,
        *,
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class StraightThroughOp(DefinedOp):
    """A copy of `x`, whose gradient goes to `y`. Unlike `x + (y - y.detach())`, it is right where `y` is infinite."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class StridedSliceOp(DefinedOp):
    """The range from `starts` to `ends`, in steps of `strides`, on each of `axes`, as in Python."""

    axes: tuple[int, ...]
    out: OpResult
    x: SSAValue
    starts: SSAValue
    ends: SSAValue
    strides: SSAValue
    def __init__(
        self,
        x: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        strides: Operand | Sequence[int],
        *,
        axes: Sequence[int],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class StridedSliceGradOp(DefinedOp):
    """The gradient of `strided_slice`."""

    axes: tuple[int, ...]
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    starts: SSAValue
    ends: SSAValue
    strides: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        starts: Operand | Sequence[int],
        ends: Operand | Sequence[int],
        strides: Operand | Sequence[int],
        *,
        axes: Sequence[int],
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SubtractOp(DefinedOp):
    """`x - y`."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SubtractInplaceOp(DefinedOp):
    """`subtract`, written over its first operand."""

    out: OpResult
    x: SSAValue
    y: SSAValue
    def __init__(self, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class SubtractGradOp(DefinedOp):
    """The gradient of `subtract`."""

    axis: int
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
        axis: int = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SumOp(DefinedOp):
    """The sum over `axis`, or over everything if it is empty. `x` is first cast to `dtype`."""

    dtype: str
    keepdim: bool
    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        axis: Operand | Sequence[int],
        *,
        dtype: str = ...,
        keepdim: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SumGradOp(DefinedOp):
    """The gradient of `sum`."""

    keepdim: bool
    reduce_all: bool
    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        keepdim: bool = ...,
        reduce_all: bool = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class SwigluOp(DefinedOp):
    """`silu(x) * y`. With a null `y`, the two are the halves of the last dimension of `x`."""

    out: OpResult
    x: SSAValue
    y: SSAValue | None
    def __init__(
        self, x: Operand, y: Operand | None = ..., *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class SwigluGradOp(DefinedOp):
    """The gradient of `swiglu`."""

    x_grad: OpResult
    y_grad: OpResult
    x: SSAValue
    y: SSAValue | None
    out_grad: SSAValue
    def __init__(
        self,
        x: Operand,
        y: Operand | None = ...,
        out_grad: Operand = ...,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class TakeAlongAxisOp(DefinedOp):
    """For each element of `indices`, the element of `arr` that has that position along `axis`."""

    axis: int
    out: OpResult
    arr: SSAValue
    indices: SSAValue
    def __init__(
        self, arr: Operand, indices: Operand, *, axis: int, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TakeAlongAxisGradOp(DefinedOp):
    """The gradient of `take_along_axis`."""

    axis: int
    arr_grad: OpResult
    arr: SSAValue
    indices: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        arr: Operand,
        indices: Operand,
        out_grad: Operand,
        *,
        axis: int,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class TanhOp(DefinedOp):
    """The hyperbolic tangent."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class TanhInplaceOp(DefinedOp):
    """`tanh`, written over its first operand."""

    out: OpResult
    x: SSAValue
    def __init__(self, x: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...) -> None: ...

class TanhGradOp(DefinedOp):
    """The gradient of `tanh`."""

    x_grad: OpResult
    out: SSAValue
    out_grad: SSAValue
    def __init__(
        self, out: Operand, out_grad: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TileOp(DefinedOp):
    """Repeats the tensor along each dimension. `repeat_times` lines up with the last dimensions."""

    out: OpResult
    x: SSAValue
    repeat_times: SSAValue
    def __init__(
        self,
        x: Operand,
        repeat_times: Operand | Sequence[int],
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class TileGradOp(DefinedOp):
    """The gradient of `tile`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    repeat_times: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        repeat_times: Operand | Sequence[int],
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class TransposeOp(DefinedOp):
    """Reorders the dimensions: the result's dimension `i` is the operand's `perm[i]`."""

    perm: tuple[int, ...]
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, perm: Sequence[int], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TransposeGradOp(DefinedOp):
    """The gradient of `transpose`."""

    perm: tuple[int, ...]
    x_grad: OpResult
    out_grad: SSAValue
    def __init__(
        self, out_grad: Operand, *, perm: Sequence[int], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TrilOp(DefinedOp):
    """Zeroes what lies above `diagonal` in the last two dimensions."""

    diagonal: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, diagonal: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TrilGradOp(DefinedOp):
    """The gradient of `tril`."""

    diagonal: int
    x_grad: OpResult
    out_grad: SSAValue
    def __init__(
        self, out_grad: Operand, *, diagonal: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TriuOp(DefinedOp):
    """Zeroes what lies below `diagonal` in the last two dimensions."""

    diagonal: int
    out: OpResult
    x: SSAValue
    def __init__(
        self, x: Operand, *, diagonal: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TriuGradOp(DefinedOp):
    """The gradient of `triu`."""

    diagonal: int
    x_grad: OpResult
    out_grad: SSAValue
    def __init__(
        self, out_grad: Operand, *, diagonal: int = ..., results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class TruncatedGaussianRandomOp(DefinedOp):
    """Normally distributed numbers, restricted to the range from `a` to `b`."""

    shape: tuple[int, ...] | None
    a: float
    b: float
    mean: float
    std: float
    seed: int
    dtype: str | None
    place: str
    out: OpResult
    def __init__(
        self,
        *,
        shape: Sequence[int] | None = ...,
        a: float = ...,
        b: float = ...,
        mean: float = ...,
        std: float = ...,
        seed: int = ...,
        dtype: str | None = ...,
        place: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class UniformOp(DefinedOp):
    """Numbers drawn evenly from `min` to `max`. A nonzero `seed` gives the same ones in every step."""

    seed: int
    dtype: str | None
    place: str
    out: OpResult
    shape: SSAValue
    min: SSAValue
    max: SSAValue
    def __init__(
        self,
        shape: Operand | Sequence[int],
        min: Operand | float,
        max: Operand | float,
        *,
        seed: int = ...,
        dtype: str | None = ...,
        place: str = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class UnsqueezeOp(DefinedOp):
    """Inserts a dimension of size 1 at each `axis` in turn."""

    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self, x: Operand, axis: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class UnsqueezeInplaceOp(DefinedOp):
    """`unsqueeze`, written over its first operand."""

    out: OpResult
    x: SSAValue
    axis: SSAValue
    def __init__(
        self, x: Operand, axis: Operand | Sequence[int], *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class UnsqueezeGradOp(DefinedOp):
    """The gradient of `unsqueeze`."""

    x_grad: OpResult
    x: SSAValue
    out_grad: SSAValue
    axis: SSAValue
    def __init__(
        self,
        x: Operand,
        out_grad: Operand,
        axis: Operand | Sequence[int],
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class UpdateLossScalingInplaceOp(DefinedOp):
    """Zeroes each tensor if `found_infinite` holds and, unless `stop_update`, adapts the loss scale."""

    incr_every_n_steps: int
    decr_every_n_nan_or_inf: int
    incr_ratio: float
    decr_ratio: float
    out: OpResult
    loss_scaling: OpResult
    out_good_steps: OpResult
    out_bad_steps: OpResult
    x: SSAValue
    found_infinite: SSAValue
    prev_loss_scaling: SSAValue
    in_good_steps: SSAValue
    in_bad_steps: SSAValue
    stop_update: SSAValue
    def __init__(
        self,
        x: Operand | Sequence[Operand],
        found_infinite: Operand,
        prev_loss_scaling: Operand,
        in_good_steps: Operand,
        in_bad_steps: Operand,
        stop_update: Operand | int,
        *,
        incr_every_n_steps: int = ...,
        decr_every_n_nan_or_inf: int = ...,
        incr_ratio: float = ...,
        decr_ratio: float = ...,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class WhereOp(DefinedOp):
    """`x` where `condition` holds, and `y` elsewhere."""

    out: OpResult
    condition: SSAValue
    x: SSAValue
    y: SSAValue
    def __init__(
        self, condition: Operand, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class WhereInplaceOp(DefinedOp):
    """`where`, written over `x`."""

    out: OpResult
    condition: SSAValue
    x: SSAValue
    y: SSAValue
    def __init__(
        self, condition: Operand, x: Operand, y: Operand, *, results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...

class WhereGradOp(DefinedOp):
    """The gradient of `where`."""

    x_grad: OpResult
    y_grad: OpResult
    condition: SSAValue
    x: SSAValue
    y: SSAValue
    out_grad: SSAValue
    def __init__(
        self,
        condition: Operand,
        x: Operand,
        y: Operand,
        out_grad: Operand,
        *,
        results: ResultTypes = ...,
        attributes: Attributes = ...,
    ) -> None: ...

class WhileOp(DefinedOp):
    """Runs its region while the condition holds. The region yields it, then the values."""
    def __init__(
        self, *inputs: Operand | Sequence[Operand], results: ResultTypes = ..., attributes: Attributes = ...
    ) -> None: ...
