"""The backend of plain torch operations: any device and dtype, tuned for a CPU.

- A block of experts goes from gather to output at once, and a hot expert is cut into several, so
  that rows stay in cache and scratch stays small.
- fp32 products go to oneDNN on AMD with AVX-512, where MKL leaves half of the speed unused, unless
  ``torch.backends.mkldnn.enabled`` is off. oneDNN keeps code for each shape, so memory rises over
  the first hundred steps and then stays level.
- Weights' gradients take no huge pages, which cost up to 60% more time on a virtual machine that
  hands free memory back to its host.

``cpu.py`` tells the kinds of CPU apart, and the tests run each kind's ways on any. These variables
make any x86 CPU act like one with AVX2 alone:

    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2
"""

from moe_torch.ops.torch_backend.grouped import grouped_outer, grouped_product
from moe_torch.ops.torch_backend.mlp import (
    dropout_factors,
    mlp_backward,
    mlp_forward,
    mlp_weight_gradients,
)

__all__ = [
    "dropout_factors",
    "grouped_outer",
    "grouped_product",
    "mlp_backward",
    "mlp_forward",
    "mlp_weight_gradients",
]
