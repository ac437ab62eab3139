"""A model as a checkpoint sees it."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_torch.distributed.checkpoint.settings import settings_of
from moe_torch.distributed.checkpoint.storage import Pieces, pieces_of
from moe_torch.distributed.ddp import REDUCER
from moe_torch.distributed.mesh import meta_buffers
from moe_torch.distributed.mesh.sharding import folded_parameters
from moe_torch.distributed.mesh.sync import reshard
from moe_torch.internals import plain_name, uncompiled
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.ledger.ledger import Ledger

KEEP_NAMES = "let each stage keep the names that its layers have in the whole model"


class Stage:
    """One module's state, under names that no wrapper changes."""

    def __init__(self, model: nn.Module, with_frozen: bool) -> None:
        while True:
            model = uncompiled(model)
            if not isinstance(model, DistributedDataParallel) and not hasattr(model, REDUCER):
                break
            model = model.get_submodule("module")
        reshard(model)
        # Offloaded weights have their file, and loading them would bring them all into memory.
        offloaded = [
            m for m in model.modules() if isinstance(m, MLPExperts) and m.storage.is_offloaded
        ]
        left_out = {
            id(tensor)
            for experts in offloaded
            for tensor in experts.storage.tensors(experts).values()
        }
        left_out |= {id(p) for p in model.parameters() if not (with_frozen or p.requires_grad)}
        state = {k: v for k, v in model.state_dict(keep_vars=True).items() if id(v) not in left_out}
        self.model, self.keys = model, {plain_name(key): key for key in state}
        self.tensors = {plain_name(k): v for k, v in state.items() if isinstance(v, Tensor)}
        self.objects = {plain_name(k): v for k, v in state.items() if not isinstance(v, Tensor)}
        self.names: dict[Tensor, str] = {
            parameter: plain_name(name) for name, parameter in model.named_parameters()
        }
        # A wrapper has the name of the module inside it, which comes later and takes its place.
        self.modules = {plain_name(name): module for name, module in model.named_modules()}
        self.ledgers = {name: m for name, m in self.modules.items() if isinstance(m, Ledger)}
        self.buffers = meta_buffers.find(self.modules, self.tensors.values())
        self.folded = folded_parameters(model)
        for name, tensor in self.tensors.items():
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device; call model.to_empty first")


class View:
    """The same for a model, or for all pipeline stages of this rank together."""

    def __init__(self, model: nn.Module | Sequence[nn.Module], with_frozen: bool = True) -> None:
        parts = model if isinstance(model, (list, tuple)) else [model]
        self.stages = stages = [Stage(part, with_frozen) for part in parts]  # type: ignore[arg-type]
        self.tensors = {key: value for s in stages for key, value in s.tensors.items()}
        self.objects = {key: value for s in stages for key, value in s.objects.items()}
        self.names = {key: value for s in stages for key, value in s.names.items()}
        self.ledgers = {key: value for s in stages for key, value in s.ledgers.items()}
        self.folded = {key: value for s in stages for key, value in s.folded.items()}
        self.settings = {k: v for s in stages for k, v in settings_of(s.modules).items()}
        self.keys = {*self.tensors, *self.objects}
        for key, tensor in (item for stage in stages for item in stage.tensors.items()):
            if tensor is not self.tensors[key]:
                raise ValueError(f"several stages of model have {key}; {KEEP_NAMES}")

    def pieces(self) -> dict[str, Pieces]:
        return {f"model.{k}": pieces_of(v, self.folded.get(v)) for k, v in self.tensors.items()}

    def groups(self, optimizer: Optimizer) -> list[list[tuple[str, Tensor]]]:
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                "a ZeroRedundancyOptimizer hides its state; shard it with fsdp instead"
            )
        if any(p not in self.names for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(
                "optimizer holds a parameter that the model does not; build it after parallelize "
                "and fsdp"
            )
        return [[(self.names[p], p) for p in group["params"]] for group in optimizer.param_groups]
