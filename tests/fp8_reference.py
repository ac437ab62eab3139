"""FP8 training by its definition, in fp64 with ordinary autograd. Shares no library code."""

import torch

from tests.reference import activate

# Every magnitude of e4m3, in the order of its code.
E4M3 = torch.tensor(
    [m * 2.0**-9 for m in range(8)]
    + [(8 + m) * 2.0 ** (e - 10) for e in range(1, 16) for m in range(8)][:-1],
    dtype=torch.float64,
)


def rounded(matrix, height=1):
    """To the nearest value, and at a tie to the even code, under each block's scale."""
    blocks = matrix.detach().double().unflatten(-1, (-1, 128)).unflatten(-3, (-1, height))
    top = blocks.abs().amax((-3, -1), keepdim=True)
    scale = 2 ** (top / 448).log2().ceil().clamp(min=-100)
    size = (blocks / scale).abs().contiguous()
    above = torch.bucketize(size, E4M3).clamp(1, 126)
    excess = 2 * size - E4M3[above] - E4M3[above - 1]
    code = torch.where((excess > 0) | ((excess == 0) & (above % 2 == 0)), above, above - 1)
    return (E4M3[code] * scale).copysign(blocks).reshape(matrix.shape)


def expert_mlp(
    x, routing, w_in, w_out, b_in=None, b_out=None, updates=(0, 0), dtype=torch.float64, **step
):
    """``updates`` are adapters', which stay unrounded. Values between products have ``dtype``."""
    step = {"activation": "silu", "gated": True} | step

    def narrow(value):
        return value.to(dtype).double()

    def forward(value, change):
        return value + (change(value.detach()) - value.detach())

    def backward(value, change):
        value = value.clone()
        if value.requires_grad:
            value.register_hook(lambda grad: None if grad is None else change(grad))
        return value

    def to_fp8(value):
        return rounded(narrow(value))

    w_in = forward(w_in, lambda w: rounded(w, 128)) + updates[0]
    w_out = forward(w_out, lambda w: rounded(w, 128)) + updates[1]
    x, (weights, indices) = forward(x, rounded), routing
    y = torch.zeros_like(x)
    for e in range(len(w_in)):
        tokens, slots = (indices == e).nonzero(as_tuple=True)
        if not len(tokens):
            continue
        scales = weights[tokens, slots, None]
        h = x[tokens] @ w_in[e].T + (0 if b_in is None else b_in[e])
        h = backward(forward(h, narrow), to_fp8)
        a = forward(activate(h.T, **step).T, to_fp8)
        # The product's result is narrowed before the slot's weight is applied.
        a = (
            backward(a, lambda g, s=scales: narrow((g / s).nan_to_num().float()) * s)
            if dtype.itemsize == 2
            else a
        )
        out = a @ w_out[e].T + (0 if b_out is None else b_out[e])
        y = y.index_add(0, tokens, scales * out)
    return backward(y, rounded)
