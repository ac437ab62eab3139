"""A parallelized model in a loop of accelerate's."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from moe_torch.distributed import clip_grad_norm_, ddp, load_checkpoint, save_checkpoint, trainers
from moe_torch.distributed.ddp import REDUCER
from moe_torch.distributed.mesh.agreement import together
from moe_torch.distributed.mesh.sharding import layout_of
from moe_torch.distributed.mesh.sync import reshard

__all__ = ["prepare"]

_FOLDER = "moe_torch_checkpoint"  # It lies in the folder of each save_state.
_SHARDING = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)


def prepare(accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, *others: Any) -> Any:
    """Take the place of ``accelerator.prepare``, and return the same objects in the same order.

    The accelerator's ``backward``, ``accumulate``, ``clip_grad_norm_``, ``save_state`` and
    ``load_state`` then work on sharded experts, and a saved state loads on any number of ranks.
    ``with_aux_loss`` and ``update_bias`` stay yours to call. Every rank must call this.

    ``accelerator.save_model`` refuses sharded experts.

    Args:
        accelerator: Without a plugin for FSDP or DeepSpeed, unless the model is not parallelized.
        model: After ``parallelize``. It is wrapped in ``ddp``, unless you have called ``fsdp``.
        optimizer: Built after those.
        *others: Such as data loaders and schedulers.

    Example::

        model = parallelize(model.to(accelerator.device), mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, loader = prepare(accelerator, model, optimizer, loader)
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
    if (layout := layout_of(model)) is None:
        return accelerator.prepare(model, optimizer, *others)
    reshard(model)
    with together(dist.group.WORLD):
        trainers.check_one_batch_each(layout, accelerator.num_processes)
        trainers.check_holds_own(optimizer, model)
        _check(accelerator, model, others)
        trainers.step_apart([optimizer])
    is_sharded = isinstance(model, FSDPModule)
    if not is_sharded and accelerator.device_placement:
        model.to(accelerator.device)
    prepared = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    if not is_sharded:
        handler = accelerator.ddp_handler
        prepared = ddp(prepared, **{} if handler is None else handler.to_kwargs())
    stepping = accelerator.prepare_optimizer(optimizer, device_placement=False)
    _Methods(accelerator, model, optimizer, stepping).install()
    return prepared, stepping, *(accelerator.prepare(each) for each in others)


def _check(accelerator: Accelerator, model: nn.Module, others: Iterable[Any]) -> None:
    config = accelerator.parallelism_config
    if accelerator.distributed_type in _SHARDING or (config and config.non_data_parallel_size > 1):
        raise ValueError(
            "parallelize has laid out the ranks; leave the accelerator's plugins and its "
            "parallelism_config out, and to shard, call moe_torch.distributed.fsdp"
        )
    if not accelerator.even_batches:
        raise ValueError("every rank must run every batch; leave even_batches on")
    if accelerator.project_configuration.save_on_each_node:
        raise ValueError("all ranks write one checkpoint; leave save_on_each_node off")
    if "clip_grad_norm_" in vars(accelerator) or any(
        isinstance(each, Optimizer) for each in others
    ):
        raise ValueError("an accelerator takes one parallelized model with one optimizer, once")
    if REDUCER in vars(model):
        raise ValueError("prepare wraps the model in ddp itself; leave ddp out")


class _Methods:
    """Each method but the hooks is called with the accelerator's own that it wraps."""

    def __init__(self, accelerator: Any, model: nn.Module, optimizer: Optimizer, stepping: Any):
        self._accelerator, self._model = accelerator, model
        self._optimizer, self._stepping = optimizer, stepping

    def install(self) -> None:
        accelerator = self._accelerator
        accelerator.register_save_state_pre_hook(self._before_saving)
        accelerator.register_load_state_pre_hook(self._before_loading)
        methods = dict.fromkeys(("save_state", "load_state"), self._without_optimizer)
        methods |= {"clip_grad_norm_": self._clip, "save_model": self._save_model}
        for name, method in (methods | {"unwrap_model": self._unwrap}).items():
            setattr(accelerator, name, partial(method, getattr(accelerator, name)))

    def _before_saving(self, models: list[Any], weights: list[Any], folder: str) -> None:
        save_checkpoint(Path(folder, _FOLDER), self._model, self._optimizer)
        del weights[self._place(models)]
        # It stores its count of microbatches. Other ranks accumulate another number of them, and
        # would take that count for the middle of a step.
        self._accelerator.step %= self._accelerator.gradient_accumulation_steps

    def _before_loading(self, models: list[Any], folder: str) -> None:
        load_checkpoint(Path(folder, _FOLDER), self._model, self._optimizer)
        del models[self._place(models)]

    def _place(self, models: list[Any]) -> int:
        return next(i for i, each in enumerate(models) if self._model in each.modules())

    def _without_optimizer(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No hook keeps it from giving every rank the first one's state."""
        own = vars(self._stepping)
        own.update(state_dict=dict, load_state_dict=lambda state: None)
        try:
            return inner(*args, **kwargs)
        finally:
            del own["state_dict"], own["load_state_dict"]

    def _clip(
        self, inner: Any, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self._accelerator.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def _unwrap(self, inner: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        return inner(model.module if REDUCER in vars(model) else model, *args, **kwargs)

    def _save_model(
        self, inner: Callable[..., None], model: Any, *args: Any, **kwargs: Any
    ) -> None:
        if layout_of(model) is not None:
            raise ValueError(
                "save_model would write only the first rank's experts; on every rank call "
                "save_state, or moe_torch.hf.save_pretrained"
            )
        inner(model, *args, **kwargs)
