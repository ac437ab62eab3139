"""Our losses, bias updates, statistics and checkpoints in transformers' ``Trainer``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_core import scale_gradient
from moe_torch.distributed.mesh.gloo import pause_at_exit_for
from moe_torch.hf.adapters.files import (
    EXPERTS_FOLDER,
    fits_one_adapter,
    has_peft_adapter,
    is_peft_model,
    save_lora,
)
from moe_torch.hf.adapters.peft_files import load_skipped_adapter
from moe_torch.hf.interface.experts_layout import uses_interface
from moe_torch.hf.peft.accelerate import accelerate_experts
from moe_torch.hf.saving import check_stock_routing, read_tensors, write_model, write_tensors
from moe_torch.hf.trainer import parallel, private_api
from moe_torch.hf.trainer.parallel import is_parallel
from moe_torch.layers.experts.lora import FROZEN, LowRankAdapter
from moe_torch.layers.router.policy import BIAS_NAME, policy_of
from moe_torch.layers.router.rules import Rules
from moe_torch.training.aux_loss import with_aux_loss
from moe_torch.training.bias import update_bias
from moe_torch.training.gates import find_biases, find_gates
from moe_torch.training.stats import routing_stats

Trainer = TypeVar("Trainer")

_STATE = "moe_torch.safetensors"


def attach(trainer: Trainer, *, per_layer: bool = False) -> Trainer:
    """Give a ``transformers.Trainer`` what our layers need, in place, and return it.

    - PEFT's LoRA on the experts is sped up, as by ``accelerate_lora``.
    - The routers' losses are trained, averaged over accumulation steps, in place of the model's
      own and TRL's. They are not part of the reported loss.
    - Balancing biases are updated after each optimizer step.
    - Each log of the training loss gets ``moe/<statistic>``, the mean over layers, and
      ``moe/worst_max_over_mean``.
    - Checkpoints hold expert adapters and biases, and a resumed run equals an unbroken one. With
      expert adapters they leave out the frozen weights, and are in PEFT's format.
    - A parallelized model is wrapped in ``ddp``, unless you call ``fsdp(trainer.model)``. Its
      checkpoints resume on any number of ranks.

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
    _prepare(trainer)
    if isinstance(existing := vars(trainer).get("_moe_torch"), _Attachment):
        existing.per_layer = per_layer
        return trainer
    attachment = _Attachment(trainer, per_layer)

    class RoutingCallback(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            _check(attachment.trainer)
            _prepare(attachment.trainer)  # model_init makes a new model for each run.
            if _rules(attachment.trainer.model):
                routing_stats(attachment.trainer.model, reset=True)

        def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
            if _biases(attachment.trainer.model):
                update_bias(attachment.trainer.model)

        def on_train_end(self, *args: Any, **kwargs: Any) -> None:
            if is_parallel(model := attachment.trainer.model):  # Another trainer can then wrap it.
                attachment.trainer.model_wrapped = model

    trainer.add_callback(RoutingCallback())
    for name in private_api.METHODS:
        setattr(trainer, name, partial(getattr(attachment, name), getattr(trainer, name)))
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
        if not _has_routers(self.trainer.model):
            return inner(loss, **kwargs)
        # Here the loss is already a microbatch's share, however the trainer came by that.
        steps = private_api.accumulation_steps(self.trainer)
        whole = with_aux_loss(scale_gradient(loss, steps), self.trainer.model)
        inner(scale_gradient(whole, 1 / steps), **kwargs)

    def log(self, inner: Callable[..., None], logs: Any, *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and _rules(self.trainer.model):
            stats = routing_stats(self.trainer.model, reset=True, all_ranks=True).flat()
            by_name: dict[str, list[float]] = {}
            for key, value in stats.items():
                by_name.setdefault(key.rpartition("/")[2], []).append(value)
            logs.update({f"moe/{name}": sum(v) / len(v) for name, v in by_name.items()})
            logs["moe/worst_max_over_mean"] = max(by_name["max_over_mean"])
            logs.update(stats if self.per_layer else {})
        inner(logs, *args, **kwargs)

    def save_model(
        self,
        inner: Callable[..., None],
        output_dir: str | None = None,
        _internal_call: bool = False,
        *,
        allow_stock_mismatch: bool = False,
    ) -> None:
        model, arguments = self.trainer.model, self.trainer.args
        partial_save = _saves_adapters(model) or has_peft_adapter(model)
        if not (_internal_call or allow_stock_mismatch):
            check_stock_routing(model, with_buffers=not partial_save)

        def save(folder: str, **kwargs: Any) -> None:
            if _saves_adapters(model) and fits_one_adapter(model):
                save_lora(model, folder, allow_stock_mismatch=True)
                return
            if _saves_adapters(model):
                base = model.get_base_model() if is_peft_model(model) else model
                save_lora(base, Path(folder, EXPERTS_FOLDER), allow_stock_mismatch=True)
            if _internal_call and not is_peft_model(model) and not is_parallel(model):
                # Resuming reads keys as they are, and would skip those of the original format.
                kwargs["save_original_format"] = False
            write_model(model, folder, _internal_call or allow_stock_mismatch, **kwargs)

        folder, sharded = output_dir or arguments.output_dir, is_parallel(model)
        if sharded and not self._save_on_all_ranks(save, folder, _internal_call):
            return
        with _saving_by(model, (lambda *args, **kwargs: None) if sharded else save):
            inner(output_dir, _internal_call=_internal_call)
        if arguments.should_save and (state := _biases(model) if sharded else _own_state(model)):
            write_tensors(Path(folder, _STATE), state)

    def _save_on_all_ranks(self, save: Callable[..., None], folder: str, resumes: bool) -> bool:
        """The trainer would call ``save`` on the first rank alone. False if there is no export."""
        model, arguments = self.trainer.model, self.trainer.args
        exports = hasattr(type(model), "save_pretrained")
        is_needed = not arguments.save_only_model or arguments.load_best_model_at_end
        if (resumes and is_needed) or not exports:
            parallel.save_state(self.trainer, folder)
        if exports and has_peft_adapter(model):
            state = parallel.adapter_state(model)
            save(folder, state_dict=state, is_main_process=arguments.should_save)
        elif exports:
            save(folder)
        return exports

    def _load_from_checkpoint(
        self, inner: Callable[..., None], resume_from_checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        if parallel.holds_state(self.trainer, resume_from_checkpoint):
            return  # The weights are read with the optimizer's state.

        def load() -> None:
            inner(resume_from_checkpoint, *args, **kwargs)
            load_skipped_adapter(self.trainer.model, Path(resume_from_checkpoint))

        self._load(load, resume_from_checkpoint)

    def _load_best_model(self, inner: Callable[[], None]) -> None:
        folder = self.trainer.state.best_model_checkpoint
        if parallel.holds_state(self.trainer, folder):
            parallel.load_weights(self.trainer, folder)
        else:
            self._load(inner, folder)

    def _load(self, load_rest: Callable[[], None], folder: str) -> None:
        model, file = self.trainer.model, Path(folder, _STATE)
        state = _own_state(model)
        stored = read_tensors(file) if file.exists() else {}
        for key in sorted(state.keys() | stored.keys()):
            ours, theirs = (tuple(d[key].shape) if key in d else "absent" for d in (state, stored))
            if ours != theirs:
                raise ValueError(
                    f"{key} is {ours} in the model but {theirs} in {file}; resume with the "
                    "adapters and options of the run that saved it, and attach to both runs"
                )
        if not _saves_adapters(model):
            load_rest()
        with torch.no_grad():
            for key, tensor in _own_state(model).items():
                tensor.copy_(stored[key])


@contextmanager
def _saving_by(model: nn.Module, save: Callable[..., None]) -> Iterator[None]:
    attributes = vars(model)
    before = attributes.get("save_pretrained")
    attributes["save_pretrained"] = save
    try:
        yield
    finally:
        del attributes["save_pretrained"]
        if before is not None:
            attributes["save_pretrained"] = before


def _prepare(trainer: Any) -> None:
    model = trainer.model
    if vars(trainer).get("_moe_torch_accelerated") is not model:  # Or it would warn again.
        vars(trainer)["_moe_torch_accelerated"] = model
        accelerate_experts(model)
    if _is_balanced(model):
        private_api.switch_off_trl_balance_loss(trainer)


def _has_routers(model: nn.Module) -> bool:
    """This stops at the first router, as each microbatch asks."""
    return any(policy_of(module) is not None for module in model.modules())


def _rules(model: nn.Module) -> list[Rules]:
    return [policy.rules for m in model.modules() if (policy := policy_of(m)) is not None]


def _is_balanced(model: nn.Module) -> bool:
    return any(
        r.balance_coef or r.sequence_balance_coef or r.has_bias or r.policy != "top_k"
        for r in _rules(model)
    )


def _has_own_loss(model: nn.Module) -> bool:
    """Only some families' configurations have this public setting, and a plain module has none."""
    config = model.config if hasattr(model, "config") else None
    return hasattr(config, "output_router_logits") and bool(config.output_router_logits)  # type: ignore[union-attr]


def _saves_adapters(model: nn.Module) -> bool:
    """A plain module is saved whole, adapters included, as the trainer does by itself."""
    adapted = any(isinstance(module, LowRankAdapter) for module in model.modules())
    return adapted and hasattr(type(model), "save_pretrained")


def _biases(model: nn.Module) -> dict[str, Tensor]:
    biases = find_biases(model) if _rules(model) else {}
    return {f"{name}.{BIAS_NAME}": bias for name, bias in biases.items()}


def _own_state(model: nn.Module) -> dict[str, Tensor]:
    """What changes in training, and the trainer's own loading would miss."""
    if not _saves_adapters(model):
        return _biases(model)
    return {**_biases(model), **{n: p for n, p in model.named_parameters() if p.requires_grad}}


def _check(trainer: Any) -> None:
    model = trainer.model
    if not any(map(uses_interface, model.modules())):
        find_gates(model)  # It says how to get a router.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1:
        raise ValueError(
            "attach does not work with the trainer's own FSDP, DeepSpeed or DataParallel; start "
            "with torchrun, and to shard, call parallelize and then fsdp(trainer.model) of "
            "moe_torch.distributed"
        )
    if _has_own_loss(model) and _rules(model) and not _is_balanced(model):
        raise ValueError(
            "config.output_router_logits asks for a balance loss, which attach replaces with the "
            "layers' own, and they have none; pass balance_coef or bias_rate to "
            "replace_moe_layer, or set config.output_router_logits = False"
        )
    if private_api.is_own_reference(trainer) and any(rules.bias_rate for rules in _rules(model)):
        raise ValueError(
            "bias_rate would also move the routing of this trainer's reference model, which shares "
            "the routers; balance with balance_coef instead"
        )
    for module in model.modules():
        if isinstance(module, LowRankAdapter) and not any(
            parameter.requires_grad for parameter in module.parameters()
        ):
            raise ValueError(FROZEN)
