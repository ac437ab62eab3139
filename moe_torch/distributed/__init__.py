"""Expert, tensor and data parallelism, with the gradients of a single process.

Capacity, Sinkhorn and expert choice apply to each rank's own batch. ``update_bias``,
``balance_scope="global"`` and ``routing_stats(all_ranks=True)`` sum over the mesh, and count each
batch once. ``GradScaler`` skips the same steps on all ranks and stages.

## Pipelines

Every stage calls ``clip_grad_norm_`` and ``GradScaler.step`` equally often. Stages keep the names
that their layers have in the whole model. A schedule that splits backward needs ``fsdp`` and torch
2.12 or later, and keeps the parameters gathered. Its first half keeps ``3 * I`` elements a slot, so
that the second repeats no wide product, but a checkpoint or a compiled block repeats its work for
each half.

Without ``parallelize``, give ``ddp`` the stage's ``process_group`` or ``fsdp`` its ``mesh``,
``clip_grad_norm_`` a ``pipeline_mesh``, and each stage its own checkpoint. ``GradScaler`` then
knows only its own stage.

## Split sequences

With ``sequence_dim``, a rank passes its positions, any number of them, and a loss of each sequence
is that of the whole sequence. ``sequence_ids`` must mean the same on all pieces. Every other loss,
and capacity, takes a piece for a microbatch. A converted model with ``position_ids`` refuses that
loss. A layer also takes a ``DTensor`` that is sharded by position, whose pieces share one loss.

## Compilation

With ``fullgraph=True, dynamic=True``, new loads do not recompile a block. The compiler then orders
the transfers, so all ranks must compile it, agree on whether its input needs a gradient, and have a
token, if only a masked one. Under ``fsdp`` the block must be a unit. Otherwise the graph breaks
around the exchange, which has none of those limits. With ``replicated_dim``, a layer that may draw
random numbers shares its seed outside the graph.

Activation checkpointing repeats the exchange. A selective checkpoint does not, if it keeps the
results of the functional collectives ``all_to_all_single``, ``all_gather_into_tensor`` and
``reduce_scatter_tensor``.

## Errors

Ranks that exchange tokens raise if they are in different layers, or differ in dtype or grad mode.
When a rank is killed, the others raise at once on gloo. A rank that only stops shows at the group's
timeout. A process in which we have used gloo pauses for 0.1 s as it exits, or gloo's threads could
abort it.

## Limits

- The exchange has no second derivative.
- Experts without replicas follow FSDP's ``param_dtype``, but not its ``offload_policy``.
- A converted model's own router is cast by FSDP's ``mp_policy`` like any other layer.
- Plain tensors are taken to be the same on all ranks. Dense layers that hold shards in plain
  tensors, as Megatron's do, need ``parallelize`` on each sparse layer and their own reduction.
- ``torch.save(model.state_dict())`` keeps only the calling rank's shards.
"""

from moe_torch.distributed.balancer import LoadBalancer
from moe_torch.distributed.checkpoint.api import load_checkpoint, save_checkpoint
from moe_torch.distributed.ddp import ddp
from moe_torch.distributed.fsdp import fsdp
from moe_torch.distributed.gradients import clip_grad_norm_, parameter_groups
from moe_torch.distributed.mesh.layout import node_mesh
from moe_torch.distributed.mesh.sync import sync_parameters
from moe_torch.distributed.parallelize import parallelize

__all__ = [
    "LoadBalancer",
    "clip_grad_norm_",
    "ddp",
    "fsdp",
    "load_checkpoint",
    "node_mesh",
    "parallelize",
    "parameter_groups",
    "save_checkpoint",
    "sync_parameters",
]
