"""Expert, tensor and data parallelism, with the gradients of a single process."""

import atexit as _atexit
import time as _time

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

# A thread of gloo needs the GIL to free the last collective's tensors, and aborts the process if
# Python is shutting down by then. destroy_process_group does not end it while a mesh is cached.
_atexit.register(_time.sleep, 0.1)
