"""Finding the other stages of a pipeline, for calls that are given parameters and no model."""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from moe_torch.distributed.mesh.layout import Layout
from moe_torch.distributed.mesh.sync import reshard

# A parameter cannot carry its layout, as FSDP and to_empty replace it. The model outlives both.
_stages: weakref.WeakKeyDictionary[nn.Module, Layout] = weakref.WeakKeyDictionary()


def note_stage(model: nn.Module, layout: Layout | None) -> None:
    if layout is not None and layout.pipeline is not None:
        _stages[model] = layout


def pipeline_layout(parameters: Sequence[Tensor]) -> Layout | None:
    """The layout of the pipeline stage that holds these parameters, if one does.

    A stage that trains nothing may be given none, and the other stages still wait for it.
    """
    given = set(parameters)
    for stage, layout in list(_stages.items()):
        if not given:
            if not any(parameter.requires_grad for parameter in stage.parameters()):
                return layout
            continue
        reshard(stage)  # FSDP shows other parameters while it holds them gathered.
        if not given.isdisjoint(stage.parameters()):
            return layout
    return None
