from op_inputs import Inputs, case

make = Inputs(15)
normal = make.normal


def by_formula(x, weight, label, bias=None, transpose_y=False, logit_scale=1.0, soft_cap=None, **rest):
    """Paddle has no such op."""
    import paddle

    logits = (paddle.matmul(x, weight, transpose_y=transpose_y) + (0 if bias is None else bias)) * logit_scale
    logs = paddle.nn.functional.log_softmax(soft_cap * paddle.tanh(logits / soft_cap) if soft_cap else logits)
    smoothing, classes = rest.get("label_smoothing", 0), logs.shape[-1]
    target = (label[..., None] == paddle.arange(classes)).astype(x.dtype) * (1 - smoothing) + smoothing / classes
    losses = -(target * logs).sum(-1) * (label != rest.get("ignore_index", -100)).astype(x.dtype)
    return losses.sum() if rest.get("summed") else losses


def head(op="pir.linear_cross_entropy", transpose_y=False, **rest):
    tensors = {"x": normal(3, 6, 4), "weight": normal(7, 4) if transpose_y else normal(4, 7)}
    tensors["label"] = make.whole(3, 6, low=min(rest.get("ignore_index", 0), 0), high=7)
    trained = ("x weight" + " bias" * ("bias" in rest), by_formula) if op.endswith("entropy") else ("", None)
    return case(op, *trained, **tensors, transpose_y=transpose_y, **rest)


CASES = [
    head(),
    head(transpose_y=True, ignore_index=-1, summed=True),
    head(bias=normal(7), ignore_index=2, label_smoothing=0.2),
    head(transpose_y=True, bias=normal(7), logit_scale=0.7, soft_cap=1.5, label_smoothing=0.1, summed=True),
    head("pir.softmax_parts", bias=normal(7), start_index=3, vocab_size=12, label_smoothing=0.1),
]
