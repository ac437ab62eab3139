"""The backend of Triton kernels: fp32, bf16 and fp16 on a GPU, with no wait for the host.

Any width and any weight strides work, but wide, pipelined loads need widths that are multiples of
16. A call takes up to ``2**30`` slots. If more slots are filled than ``max_rows`` allows, the
tokens that do not fit come out as NaN. Dropout draws another mask than the torch backend does from
the same seed.

The choices equal ``moe_core.route``'s bit for bit. Replayed choices, fp64 logits and more than
2,048 experts take that function itself. Losses of a sequence, of all ranks or of a subclass are
torch operations, as are all losses under ``torch.compile``.

Packed weights are rounded as ``dequantize_experts`` rounds them. In bf16 that holds for weights
from ``2**-100`` up and scales below ``2**28``. fp32, AMD, an odd number of inputs, and int4 with a
gate whose width is no multiple of 64 decode one value at a time, and the rest two.

Descriptors need strides in multiples of 16 bytes and, with the gate's half first, a width in
multiples of 128. Weight gradients use neither those nor persistent programs, as their loops are
long and their rows are gathered.
"""

from moe_torch.ops.triton_backend.mlp import (
    dropout_factors,
    mlp_backward,
    mlp_forward,
    mlp_weight_gradients,
)
from moe_torch.ops.triton_backend.products import grouped_product
from moe_torch.ops.triton_backend.support import obstacle
from moe_torch.ops.triton_backend.weight_gradients import grouped_outer

__all__ = [
    "dropout_factors",
    "grouped_outer",
    "grouped_product",
    "mlp_backward",
    "mlp_forward",
    "mlp_weight_gradients",
    "obstacle",
]
