"""Inductor without Dynamo, for loops whose callers know what they were compiled for.

``torch.compile`` would check its guards in each call, which takes as long as a small loop. It
would also compile again for one row, for inference mode and for another number of threads.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

Loop = Callable[..., Sequence[Tensor]]

_OPTIONS: dict[str, Any] = {
    # The loops take torch's threads at each call, and are divided finely enough for this many.
    "cpp.dynamic_threads": True,
    "cpp.threads": 64,
    "cpp.enable_floating_point_contract_flag": "fast",
    # A decoded weight must stay in its register, however long its formula is.
    "realize_opcount_threshold": 1 << 20,
    "realize_reads_threshold": 1 << 20,
    "realize_acc_reads_threshold": 1 << 20,
    "assert_indirect_indexing": False,  # The callers have checked the experts' numbers.
    "size_asserts": True,
    "compile_threads": 1,  # Otherwise a pool of processes would outlive the call.
}


class _Module(nn.Module):
    def __init__(self, function: Loop) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._function(*tensors)


def compile_loop(function: Loop, examples: Sequence[Tensor], varying: int) -> Loop:
    """For tensors like ``examples``, of which the first ``varying`` may have any length."""
    import torch._inductor

    sizes = tuple(
        {0: torch.export.Dim.DYNAMIC} if i < varying else None for i in range(len(examples))
    )
    program = torch.export.export(_Module(function), tuple(examples), dynamic_shapes=(sizes,))
    graph = program.graph_module
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    loop: Loop = torch._inductor.compile(graph, inputs, _OPTIONS)
    return loop
