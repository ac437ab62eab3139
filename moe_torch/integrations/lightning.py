"""Lightning: a callback for the routers under any strategy, and a strategy for sharded experts."""

import gc
import io
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.optim import Optimizer

from moe_core import checks
from moe_torch import distributed, routing_stats, update_bias, with_aux_loss
from moe_torch.distributed import trainers
from moe_torch.distributed.mesh.sharding import layout_of
from moe_torch.training.gates import find_gates, needs_update
from moe_torch.training.stats import take_summary

__all__ = ["ExpertParallelStrategy", "MoECallback"]

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class MoECallback(Callback):
    """Trains the routers' losses, calls ``update_bias`` after each step, and logs ``moe/...``.

    The losses take the scale of the one that ``training_step`` returns, which must be a mean over
    the batch. With manual optimization, give ``manual_backward`` the result of ``with_aux_loss``.

    Args:
        per_layer: Also log ``moe/<layer>/<statistic>``.
    """

    def __init__(self, *, per_layer: bool = False) -> None:
        self.per_layer, self._step = per_layer, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """@private"""
        find_gates(pl_module)  # It says how to get a router.
        routing_stats(pl_module, reset=True)
        self._step, strategy = trainer.global_step, trainer.strategy
        # No hook can replace the loss, and only here is it not yet scaled in any strategy.
        if pl_module.automatic_optimization and "training_step" not in vars(strategy):
            vars(strategy)["training_step"] = partial(_with_losses, strategy.training_step, trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """@private"""
        before, self._step = self._step, trainer.global_step
        if before != self._step and needs_update(pl_module):
            update_bias(pl_module)
        every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and before // every != self._step // every:
            summary = take_summary(pl_module, self.per_layer)
            pl_module.log_dict(summary, logger=bool(trainer.loggers), batch_size=1)


def _with_losses(step: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    output, module = step(*args, **kwargs), trainer.lightning_module
    if isinstance(output, Mapping) and "loss" in output:
        return {**output, "loss": with_aux_loss(output["loss"], module)}
    return with_aux_loss(output, module) if isinstance(output, Tensor) else output


class ExpertParallelStrategy(DDPStrategy):
    """Shards the experts over ranks, each of which has a batch of its own. It adds a callback too.

    A checkpoint is a folder, which resumes on any number of ranks, and whose weights
    ``moe_torch.distributed.load_checkpoint`` also reads. Optimization must be automatic.

    For a model that no rank can hold, call ``parallelize`` and ``fsdp`` yourself in
    ``configure_model``, with ``self.trainer.strategy.mesh``.

    Args:
        expert_parallel_size: The ranks that share one copy of the experts.
        fsdp_units: Shard the rest too, with these as the ``units`` of ``fsdp``. Default: ``ddp``.
        parallel_options: Keywords for ``parallelize``, such as ``chunks``.
        ddp_options: Keywords for ``ddp``, such as ``find_unused_parameters``.
        **options: ``process_group_backend``, ``timeout``, ``start_method`` and
            ``cluster_environment``, as in ``DDPStrategy``.

    Example::

        Trainer(devices=8, strategy=ExpertParallelStrategy(4), gradient_clip_val=1.0).fit(module)
    """

    def __init__(
        self,
        expert_parallel_size: int,
        *,
        fsdp_units: Iterable[type[nn.Module]] | None = None,
        parallel_options: Mapping[str, Any] | None = None,
        ddp_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        checks.check_int("expert_parallel_size", expert_parallel_size)
        for name in options.keys() - {
            "process_group_backend",
            "timeout",
            "start_method",
            "cluster_environment",
        }:
            raise TypeError(f"{name} is no option of this strategy; DDP's own go in ddp_options")
        if options.get("start_method", "popen") != "popen":
            raise ValueError("start_method must be 'popen', as no one process holds all experts")
        super().__init__(**options)
        self._size, self._units = (
            expert_parallel_size,
            None if fsdp_units is None else [*fsdp_units],
        )
        self._parallel, self._ddp = dict(parallel_options or {}), dict(ddp_options or {})
        self._mesh: DeviceMesh | None = None

    @property
    def mesh(self) -> DeviceMesh:
        """``("dp", "ep")``, with which ``configure_model`` can parallelize a model by itself."""
        if self.world_size % self._size:
            raise ValueError(
                f"expert_parallel_size={self._size} must divide the {self.world_size} ranks"
            )
        if self._mesh is None:
            shape, names = (self.world_size // self._size, self._size), ("dp", "ep")
            self._mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)
        return self._mesh

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """@private"""
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        """@private"""
        return False

    def setup(self, trainer: Any) -> None:
        """@private"""
        module, is_fitting = trainer.lightning_module, trainer.state.fn == "fit"
        if is_fitting and not module.automatic_optimization:
            raise ValueError(
                "ExpertParallelStrategy needs automatic_optimization; for a loop of your own, use "
                "moe_torch.distributed.ddp or fsdp"
            )
        trainer.accelerator.setup(trainer)
        self.model = self._sharded(self.precision_plugin.convert_module(module))
        if is_fitting:
            if not any(isinstance(m, FSDPModule) for m in module.modules()):
                gc.collect()  # The wrapper of an earlier run may only be waiting for this.
                self.model = distributed.ddp(module, **self._ddp)
            if not any(isinstance(callback, MoECallback) for callback in trainer.callbacks):
                trainer.callbacks.insert(0, MoECallback())
            self.setup_optimizers(trainer)
            trainers.step_apart(self.optimizers)
        self.setup_precision_plugin()
        vars(self.precision_plugin).update(clip_grad_by_norm=_by_norm, clip_grad_by_value=_by_value)

    def _sharded(self, module: Any) -> Any:
        if layout_of(module) is None:
            distributed.parallelize(module, self.mesh, **self._parallel)
            module.to(self.root_device)
            if self._units is not None:
                distributed.fsdp(module, units=self._units)
        trainers.check_one_batch_each(layout_of(module), self.world_size)  # type: ignore[arg-type]
        if isinstance(module, FSDPModule):
            for name in (name for name in _STEPS if name not in vars(module)):
                register_fsdp_forward_method(module, name)  # type: ignore[arg-type]
        elif not any(isinstance(m, FSDPModule) for m in module.modules()):
            module.to(self.root_device)
        return module

    def teardown(self) -> None:
        """@private The shards stay on their devices."""
        self.model = self.lightning_module
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            part.teardown()  # type: ignore[union-attr]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """@private"""
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """@private"""
        return {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """@private"""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """@private Lightning's part goes in with the rest, so a save is whole or absent."""
        if storage_options is not None:
            raise TypeError("ExpertParallelStrategy saves to a folder; leave storage_options out")
        torch.save(checkpoint, own := io.BytesIO())
        extra = {"lightning": torch.frombuffer(bytearray(own.getbuffer()), dtype=torch.uint8)}
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []
        module: Any = self.lightning_module
        distributed.save_checkpoint(
            self.broadcast(filepath), module, optimizers or None, extra=extra
        )

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """@private"""
        module: Any = self.lightning_module
        optimizers = self.optimizers if module.trainer.state.fn == "fit" else None
        extra = distributed.load_checkpoint(self.broadcast(checkpoint_path), module, optimizers)
        if "lightning" not in extra:
            raise ValueError(f"ckpt_path={checkpoint_path} was not saved by ExpertParallelStrategy")
        own = io.BytesIO(extra["lightning"].numpy().tobytes())
        checkpoint: dict[str, Any] = torch.load(own, "cpu", weights_only=weights_only)
        return checkpoint


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _by_norm(optimizer: Optimizer, clip_val: float) -> None:
    distributed.clip_grad_norm_(_parameters(optimizer), clip_val)


def _by_value(optimizer: Optimizer, clip_val: float) -> None:
    nn.utils.clip_grad_value_(_parameters(optimizer), clip_val, foreach=False)
