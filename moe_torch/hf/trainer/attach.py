"""Our losses, bias updates, statistics and checkpoints in transformers' ``Trainer``."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from moe_core import scale_gradient
from moe_torch.distributed.mesh.gloo import pause_at_exit_for
from moe_torch.hf.adapters.guard import watch
from moe_torch.hf.interface.experts_layout import uses_interface
from moe_torch.hf.peft.accelerate import accelerate_experts, skips_experts
from moe_torch.hf.trainer import engine, parallel, private_api, reference, sharding
from moe_torch.hf.trainer.checkpoints import Checkpoints
from moe_torch.hf.trainer.parallel import is_parallel
from moe_torch.hf.wrappers import has_peft_adapter
from moe_torch.layers.experts.adapter import ExpertAdapter
from moe_torch.training.aux_loss import with_aux_loss
from moe_torch.training.bias import update_bias
from moe_torch.training.gates import (
    find_gates,
    find_rules,
    has_own_routers,
    has_routers,
    needs_update,
)
from moe_torch.training.stats import routing_stats, take_summary

Trainer = TypeVar("Trainer")


def attach(trainer: Trainer, *, per_layer: bool = False) -> Trainer:
    """Give a ``transformers.Trainer`` what our layers need, in place, and return it.

    - PEFT's LoRA on the experts is sped up, as by ``accelerate_lora``.
    - The routers' losses are trained, averaged over accumulation steps, in place of the model's
      own and TRL's. They are not part of the reported loss.
    - Balancing biases and routers with state are updated after each optimizer step.
    - Each log of the training loss gets ``moe/<statistic>``, the mean over layers, and
      ``moe/worst_max_over_mean``.
    - Checkpoints hold all that trains, and a resumed run equals an unbroken one. With adapters
      they leave out the frozen weights, and are in PEFT's format. What they could not hold is
      refused before the first step.
    - With packed or rounded experts, TRL's reference model gets the same ones.
    - With ``use_vllm``, TRL sends the engine ``named_weights``.
    - A parallelized model is wrapped in ``ddp``, unless you call ``fsdp(trainer.model)``. Its
      checkpoints resume on any number of ranks.
    - Any other model can train under the trainer's own DeepSpeed or FSDP2.

    Call it on a model that is not converted too, or ``Trainer`` skips the experts' weights of most
    families when it resumes. It refuses DataParallel, FSDP 1, and the trainer's tensor, context and
    sequence parallelism. Where the reference model is the policy without its adapters, it refuses
    all that would move the base: ``bias_rate``, a router with state, and a trained weight.

    For a parallelized model, checkpoints also hold ``moe_torch_checkpoint/``, and these are
    refused:

    - The trainer's own FSDP or DeepSpeed, a model already in ``ddp``, and a mesh of fewer than all
      ranks or with ``pipeline_dim``, ``replicated_dim`` or ``sequence_dim``.
    - An ``optim`` other than AdamW, SGD, Adagrad and RMSprop, whose state cannot be sharded.
    - ``auto_find_batch_size``, ``even_batches=False``, and paged or continuous batching, with which
      ranks would run different numbers of forwards.
    - ``sync_ref_model``, ``use_liger_kernel``, ``model_init`` and ``save_on_each_node``.
    - Resuming a run that was not parallelized. Load its export, and start a new one.

    There ``precompute_ref_log_probs`` fails in TRL, before this can run, and under transformers
    5.17 so does SGD with ``foreach``.

    Args:
        trainer: TRL's too; on one process or under torchrun. Losses, biases and statistics need a
            converted model, or one built of our layers.
        per_layer: Also log ``moe/<layer>/<statistic>``.
    """
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
    private_api.check_private_parts(trainer)
    _check(trainer)
    parallel.check(trainer)
    engine.connect(trainer)
    _prepare(trainer)
    if isinstance(existing := vars(trainer).get("_moe_torch"), _Attachment):
        existing.per_layer = per_layer
        return trainer
    attachment, checkpoints = _Attachment(trainer, per_layer), Checkpoints(trainer)

    class RoutingCallback(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            _check(attachment.trainer)
            engine.connect(attachment.trainer)
            _prepare(attachment.trainer)  # model_init makes a new model for each run.
            checkpoints.check_can_save()
            if find_rules(attachment.trainer.model):
                routing_stats(attachment.trainer.model, reset=True)

        def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            if needs_update(attachment.trainer.model):
                update_bias(attachment.trainer.model)

        def on_train_end(self, *args: Any, **kwargs: Any) -> None:
            if is_parallel(model := attachment.trainer.model):  # Another trainer can then wrap it.
                attachment.trainer.model_wrapped = model

    trainer.add_callback(RoutingCallback())
    for owner, names in (
        (attachment, private_api.STEP_METHODS),
        (checkpoints, private_api.CHECKPOINT_METHODS),
    ):
        for name in names:
            setattr(trainer, name, partial(getattr(owner, name), getattr(trainer, name)))
    accelerator = trainer.accelerator
    accelerator.backward = partial(attachment.backward, accelerator.backward)
    parallel.drive(trainer)
    if dist.is_available() and dist.is_initialized():
        pause_at_exit_for(dist.group.WORLD)  # type: ignore[arg-type]
    vars(trainer)["_moe_torch"] = attachment
    return trainer


class _Attachment:
    """Each method is called with the one that it wraps."""

    def __init__(self, trainer: Any, per_layer: bool) -> None:
        self.trainer, self.per_layer = trainer, per_layer

    def compute_loss(
        self, inner: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _has_own_loss(self.trainer.model) and _is_balanced(self.trainer.model):
            inputs = {**inputs, "output_router_logits": False}
        return inner(model, inputs, *args, **kwargs)

    def backward(self, inner: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        if not has_routers(self.trainer.model):
            return inner(loss, **kwargs)
        # Here the loss is already a microbatch's share, however the trainer came by that.
        steps = private_api.accumulation_steps(self.trainer)
        whole = with_aux_loss(scale_gradient(loss, steps), self.trainer.model)
        inner(scale_gradient(whole, 1 / steps), **kwargs)

    def log(self, inner: Callable[..., None], logs: Any, *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and find_rules(self.trainer.model):
            logs.update(take_summary(self.trainer.model, self.per_layer))
        inner(logs, *args, **kwargs)


def _prepare(trainer: Any) -> None:
    model = trainer.model
    if vars(trainer).get("_moe_torch_accelerated") is not model:  # Or it would warn again.
        accelerate_experts(model)
        if has_peft_adapter(model):
            watch(model)
        if skips_experts(model):
            warnings.warn(
                "PEFT adapts every linear layer but no expert, as 'all-linear' does in some "
                "families; to train the experts too, add LoraConfig(target_parameters="
                "['experts.gate_up_proj', 'experts.down_proj'])",
                stacklevel=3,
            )
        reference.match_experts(trainer)
        sharding.prepare(trainer)
        vars(trainer)["_moe_torch_accelerated"] = model
    if _is_balanced(model):
        private_api.switch_off_trl_balance_loss(trainer)


def _is_balanced(model: nn.Module) -> bool:
    return has_own_routers(model) or any(
        r.balance_coef or r.sequence_balance_coef or r.has_bias or r.policy != "top_k"
        for r in find_rules(model)
    )


def _has_own_loss(model: nn.Module) -> bool:
    """Only some families' configurations have this public setting, and a plain module has none."""
    config = model.config if hasattr(model, "config") else None
    return hasattr(config, "output_router_logits") and bool(config.output_router_logits)  # type: ignore[union-attr]


def _check(trainer: Any) -> None:
    model = trainer.model
    if not any(map(uses_interface, model.modules())):
        find_gates(model)  # It says how to get a router.
    sharding.check(trainer)
    if _has_own_loss(model) and find_rules(model) and not _is_balanced(model):
        raise ValueError(
            "config.output_router_logits asks for a balance loss, which attach replaces with the "
            "layers' own, and they have none; pass balance_coef or bias_rate to "
            "replace_moe_layer, or set config.output_router_logits = False"
        )
    reference.check(trainer)
    adapters = [m for m in model.modules() if isinstance(m, ExpertAdapter)]
    if not all(any(p.requires_grad for p in adapter.parameters()) for adapter in adapters):
        raise ValueError(
            "the experts' adapters are frozen; to train them call add_lora or train_experts again "
            "as before, or else merge_lora(model)"
        )
