"""The private parts of ``Trainer`` and of TRL's trainers that ``attach`` reads or wraps."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from moe_torch.internals.trial import changed, has, mentions, names_in, trial

# Callbacks see neither the loss nor the loading of a checkpoint, so these methods are wrapped.
STEP_METHODS = ("compute_loss", "log")
CHECKPOINT_METHODS = ("save_model", "_load_from_checkpoint", "_load_best_model")
# A parallelized model needs these too, of the trainer and of its accelerator.
PARALLEL_METHODS = (
    "_has_mixed_mesh_grads",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)
ACCELERATOR_METHODS = ("prepare_model", "unwrap_model", "clip_grad_norm_")

_STEPS, _WEIGHTS = "current_gradient_accumulation_steps", "_iter_named_params"
# These trainers of TRL compare with a reference, and we read these of their arguments.
_WITH_REFERENCE = {
    "DPOTrainer": ("precompute_ref_log_probs", "sync_ref_model"),
    "KTOTrainer": ("precompute_ref_log_probs",),
    "GRPOTrainer": ("use_vllm", "sync_ref_model"),
    "RLOOTrainer": ("use_vllm", "sync_ref_model"),
    "OnlineDPOTrainer": ("use_vllm",),
}


@trial("transformers", "attach")
def try_trainer() -> bool:
    """Each method that we wrap must exist, and the trainer's own code must still call it."""
    from transformers import Trainer

    methods = (*STEP_METHODS, *CHECKPOINT_METHODS, *PARALLEL_METHODS)
    return (
        has(Trainer, *methods, "_save")
        and mentions(Trainer, *methods, "unwrap_model", "clip_grad_norm_")
        and mentions(Trainer.training_step, _STEPS, "accelerator", "backward")
        and "_internal_call" in inspect.signature(Trainer.save_model).parameters
    )


@trial("accelerate", "attach")
def try_accelerator() -> bool:
    from accelerate import Accelerator

    return has(Accelerator, "backward", *ACCELERATOR_METHODS) and mentions(
        Accelerator, "prepare_model", "ddp_handler", "parallelism_config"
    )


def check_private_parts(trainer: Any) -> None:
    """Raise unless this trainer has all that we read. Each of TRL's has parts of its own."""
    try_trainer()
    try_accelerator()
    try:
        for kind in _trl_classes(trainer):
            if not names_in(kind).isdisjoint(("aux_loss", "output_router_logits")):
                mentions(kind, "aux_loss_enabled")
                has(trainer, "aux_loss_enabled")
            if kind.__name__ in _WITH_REFERENCE:
                has(trainer, "beta", "ref_model")
                has(trainer.args, *_WITH_REFERENCE[kind.__name__])
    except AttributeError as error:
        raise changed("trl", "attach", repr(error)) from error
    vars(trainer).setdefault(_STEPS, 1)  # The training loop sets it for each optimizer step.


def save_beside_model(trainer: Any, folder: str) -> None:
    """Write the tokenizer and the arguments, as ``save_model`` does after gathering the model."""
    trainer._save(folder, {})


def accumulation_steps(trainer: Any) -> int:
    """The microbatches of the running optimizer step, which an epoch's last has fewer of."""
    steps: int = vars(trainer)[_STEPS]
    return steps


def switch_off_trl_balance_loss(trainer: Any) -> None:
    if vars(trainer).get("aux_loss_enabled"):
        trainer.aux_loss_enabled, trainer.router_aux_loss_coef = False, 0.0


def is_own_reference(trainer: Any) -> bool:
    """Whether the trainer takes the model without its adapters for its reference, as DPO can."""
    if not any(kind.__name__ in _WITH_REFERENCE for kind in _trl_classes(trainer)):
        return False
    precomputes = vars(trainer.args).get("precompute_ref_log_probs")
    return bool(trainer.beta) and trainer.ref_model is None and not precomputes


def reference_of(trainer: Any) -> Any:
    """The separate model that one of TRL's trainers compares with, if it has one."""
    has_one = any(kind.__name__ in _WITH_REFERENCE for kind in _trl_classes(trainer))
    return trainer.ref_model if has_one else None


def sender_of(trainer: Any) -> Any:
    """What sends a trainer's weights to vLLM, if it has the one that most of TRL's share."""
    if (sender := vars(trainer).get("vllm_generation")) is None:
        return None
    try:
        has(sender, _WEIGHTS)
        mentions(type(sender).sync_weights, _WEIGHTS)
    except AttributeError as error:
        raise changed("trl", "attach with use_vllm", repr(error)) from error
    return sender


def sends_only_adapters(sender: Any) -> bool:
    """From 1.21, TRL sends nothing but PEFT's adapter to a server that can load one."""
    if "save_lora_adapter" not in names_in(type(sender).sync_weights):
        return False
    if "lora_sync" not in vars(sender):
        raise changed("trl", "attach with use_vllm", "lora_sync is gone")
    return bool(sender.lora_sync)


def set_weights(sender: Any, weights: Callable[[], Iterator[tuple[str, Any]]]) -> None:
    """Have each of a sender's updates take these names and tensors."""
    setattr(sender, _WEIGHTS, weights)


def _trl_classes(trainer: Any) -> list[type]:
    return [kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
