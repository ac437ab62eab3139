"""``Trainer`` on a parallelized model, with our wrapper, clipping and checkpoints."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from moe_torch.distributed.checkpoint import storage
from moe_torch.distributed.checkpoint.api import load_checkpoint, save_checkpoint
from moe_torch.distributed.ddp import REDUCER, ddp
from moe_torch.distributed.gradients import clip_grad_norm_
from moe_torch.distributed.mesh.agreement import together
from moe_torch.distributed.mesh.sharding import layout_of, sharded_experts
from moe_torch.distributed.mesh.sync import reshard
from moe_torch.distributed.trainers import check_holds_own, check_one_batch_each
from moe_torch.hf.trainer import private_api
from moe_torch.hf.wrappers import has_peft_adapter
from moe_torch.layers.common.init import is_dtensor
from moe_torch.layers.experts.adapter import has_adapters

FOLDER = "moe_torch_checkpoint"  # It lies in each of the trainer's checkpoints.

# These optimizers' state has one number for each weight, and so can be sharded and resharded.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
# Arguments of transformers' and TRL's trainers, and why each must be off.
_REFUSED = {
    "auto_find_batch_size": "one rank would retry alone",
    "save_on_each_node": "all ranks write one checkpoint",
    "use_liger_kernel": "it replaces modules, and bypasses the wrapper",
    "use_transformers_paged": "ranks would run different numbers of forwards",
    "use_transformers_continuous_batching": "ranks would run different numbers of forwards",
    "sync_ref_model": "it needs whole weights",
}
_DONE = "_moe_torch_generates_in_step"


def is_parallel(model: nn.Module) -> bool:
    return layout_of(model) is not None


def is_sharded(trainer: Any) -> bool:
    """Whether our checkpoints hold its state. FSDP's own leave out what trains beside adapters."""
    return is_parallel(trainer.model) or trainer.is_fsdp_enabled


def drive(trainer: Any) -> None:
    """Wrap the trainer's and its accelerator's methods. They act only on a parallelized model."""
    methods, accelerator = _Methods(trainer), trainer.accelerator
    for owner, names in (
        (accelerator, private_api.ACCELERATOR_METHODS),
        (trainer, private_api.PARALLEL_METHODS),
    ):
        for name in names:
            setattr(owner, name, partial(getattr(methods, name), getattr(owner, name)))


class _Methods:
    """Each method is called with the one that it wraps."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def prepare_model(
        self,
        inner: Callable[..., nn.Module],
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        if model is not self.trainer.model or not is_parallel(model):
            return inner(model, device_placement, evaluation_mode)
        check(self.trainer)
        _generate_in_step(model)
        prepared = inner(model, False, True)  # Autocast and compilation, and no wrapper.
        if evaluation_mode or isinstance(model, FSDPModule):
            return prepared
        handler = self.trainer.accelerator.ddp_handler
        return ddp(prepared, **{} if handler is None else handler.to_kwargs())

    def unwrap_model(self, inner: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        return inner(model.module if REDUCER in vars(model) else model, *args, **kwargs)

    def clip_grad_norm_(
        self, inner: Callable[..., Any], parameters: Iterable[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if not is_parallel(self.trainer.model):
            return inner(parameters, *args, **kwargs)
        self.trainer.accelerator.unscale_gradients()
        return clip_grad_norm_(parameters, *args, **kwargs)

    def _has_mixed_mesh_grads(self, inner: Callable[..., bool], model: nn.Module) -> bool:
        """True would take the trainer past ``clip_grad_norm_``."""
        return not is_parallel(self.trainer.model) and inner(model)

    def _save_optimizer_and_scheduler(self, inner: Callable[..., None], output_dir: str) -> None:
        if not is_sharded(self.trainer):  # Else they were saved with the weights.
            inner(output_dir)

    def _load_optimizer_and_scheduler(self, inner: Callable[..., None], folder: str | None) -> None:
        trainer = self.trainer
        if folder is None or not holds_state(trainer, folder):
            return inner(folder)
        if "scheduler" not in storage.Reader(Path(folder, FOLDER)).state["extra"]:
            return load_weights(trainer, folder)
        extra = _load(trainer, folder, trainer.optimizer.optimizer)
        origins = [extra["groups"][names[0]] if names else 0 for names in _groups(trainer)]
        trainer.lr_scheduler.load_state_dict(_regrouped(extra["scheduler"], extra["size"], origins))
        return None


def check(trainer: Any) -> None:
    """Refuse, on every rank, what we cannot drive."""
    if (layout := layout_of(trainer.model)) is None:
        if trainer.is_fsdp_enabled:
            _check_optimizer(trainer)
        return
    with together(dist.group.WORLD):
        check_one_batch_each(layout, trainer.args.world_size)
        _check_arguments(trainer)
        _check_wrapper(trainer)
        _check_optimizer(trainer)


def save_state(trainer: Any, folder: str) -> None:
    """What a resumed run needs, on any number of ranks."""
    arguments, optimizer, extra = trainer.args, None, None
    if not arguments.save_only_model and trainer.lr_scheduler is not None:
        groups, optimizer = _groups(trainer), trainer.optimizer.optimizer
        extra = {"scheduler": trainer.lr_scheduler.state_dict(), "size": len(groups)}
        extra["groups"] = {name: number for number, names in enumerate(groups) for name in names}
    whole = not _is_adapted(trainer.model)
    save_checkpoint(Path(folder, FOLDER), trainer.model, optimizer, extra=extra, _frozen=whole)


def holds_state(trainer: Any, folder: str) -> bool:
    """Whether ``save_state`` wrote to this checkpoint, as it must have for a parallelized model."""
    found = Path(folder, FOLDER).is_dir() and not trainer.is_deepspeed_enabled
    if not found and is_sharded(trainer):
        raise ValueError(
            f"{folder} has no {FOLDER}, so a sharded model cannot resume from it: it was "
            "saved with save_only_model, or by a model that was not sharded. Load it as a "
            "pretrained model or adapter, and start a new run"
        )
    return found


def load_weights(trainer: Any, folder: str) -> None:
    _load(trainer, folder, None)


def _load(trainer: Any, folder: str, optimizer: Any) -> dict[str, Any]:
    whole = not _is_adapted(trainer.model)
    return load_checkpoint(Path(folder, FOLDER), trainer.model, optimizer, _frozen=whole)


def _is_adapted(model: nn.Module) -> bool:
    return has_peft_adapter(model) or has_adapters(model)


def _groups(trainer: Any) -> list[list[str]]:
    reshard(trainer.model)
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [[names[p] for p in group["params"]] for group in trainer.optimizer.param_groups]


def _regrouped(state: Any, size: int, origins: list[int]) -> Any:
    """A scheduler's lists have an entry for each group, and the groups depend on the layout."""
    if isinstance(state, dict):
        return {key: _regrouped(value, size, origins) for key, value in state.items()}
    if not isinstance(state, list):
        return state
    if any(isinstance(item, dict) and "last_epoch" in item for item in state):  # Of schedulers.
        return [_regrouped(item, size, origins) for item in state]
    # Milestones are steps, however many of them there are.
    is_by_group = len(state) == size and not any(type(item) is int and item for item in state)
    return [state[origin] for origin in origins] if is_by_group else state


def _generate_in_step(model: Any) -> None:
    """A rank whose sequences have ended must go on serving the others' tokens."""
    if hasattr(model, "generate") and _DONE not in vars(model):
        model.generate, vars(model)[_DONE] = partial(model.generate, synced_gpus=True), False
    if vars(model).get(_DONE) is False and issubclass(type(model), FSDPModule):
        register_fsdp_forward_method(model, "generate")
        vars(model)[_DONE] = True


def _check_arguments(trainer: Any) -> None:
    arguments = trainer.args
    for name, reason in _REFUSED.items():
        if vars(arguments).get(name):  # Each trainer has only some of these.
            raise ValueError(f"{name} does not work with a parallelized model, as {reason}")
    if trainer.model_init is not None:
        raise ValueError("model_init does not work with a parallelized model; pass model")
    if not trainer.accelerator.even_batches:
        raise ValueError("every rank must run every batch; leave even_batches on")
    config = trainer.accelerator.parallelism_config
    if config is not None and config.non_data_parallel_size > 1:
        raise ValueError("parallelize has laid out the ranks; leave parallelism_config out")


def _check_wrapper(trainer: Any) -> None:
    model, fix = trainer.model, "call moe_torch.distributed.fsdp(trainer.model) after building it"
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        reshard(model)
        missed = [n for n, p in model.named_parameters() if p.requires_grad and not is_dtensor(p)]
        if missed or not isinstance(model, FSDPModule):
            raise ValueError(
                f"FSDP does not cover {missed[0] if missed else 'the whole model'}, as when the "
                f"trainer adds adapters; {fix}"
            )
        return
    shardings = [sharding for _, sharding in sharded_experts(model).values()]
    if REDUCER not in vars(trainer.model_wrapped) or trainer.model_wrapped is model:
        if any(sharding.wrapper for sharding in shardings):
            gc.collect()  # An earlier trainer's wrapper may only be waiting for this.
        if any(sharding.wrapper for sharding in shardings):
            raise ValueError("the trainer wraps a parallelized model in ddp itself; leave ddp out")


def _check_optimizer(trainer: Any) -> None:
    if trainer.optimizer is not None:
        check_holds_own(trainer.optimizer, trainer.model)
    elif trainer.optimizer_cls_and_kwargs is None and trainer.args.optim not in _OPTIMIZERS:
        name = getattr(trainer.args.optim, "value", trainer.args.optim)
        raise ValueError(
            f"optim={name!r} does not work on sharded weights; use one of {', '.join(_OPTIMIZERS)}"
        )
