"""``Trainer``'s own ways to shard a model that we have not parallelized: DeepSpeed and FSDP2."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch.distributed.ddp import check_not_offloaded
from moe_torch.distributed.mesh.sharding import layout_of
from moe_torch.hf.adapters import changes
from moe_torch.hf.wrappers import base_of, is_transformers_model
from moe_torch.layers.common import baseline
from moe_torch.layers.common.init import is_partitioned
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.layers.sparse_mlp import SparseMLP


def check(trainer: Any) -> None:
    model, state = trainer.model, trainer.accelerator.state
    if trainer.args.n_gpu > 1:
        raise ValueError("attach does not work with DataParallel; start with torchrun")
    if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return
    if layout_of(model) is not None:
        raise ValueError(
            "the trainer's own FSDP or DeepSpeed would neither reduce nor save sharded experts; "
            "leave parallelize out, or leave them out and call "
            "moe_torch.distributed.fsdp(trainer.model)"
        )
    check_not_offloaded(model)
    config = trainer.accelerator.parallelism_config
    splits = config is not None and config.non_data_parallel_size > 1
    if trainer.is_deepspeed_enabled:
        splits |= state.deepspeed_plugin.get_value("tensor_parallel.autotp_size", 0) > 1
    elif not trainer.accelerator.is_fsdp2:
        raise ValueError("attach does not work with FSDP 1; set fsdp_config={'version': 2}")
    if splits:
        raise ValueError(
            "attach needs each rank to have a batch of its own; leave tensor, context and sequence "
            "parallelism out"
        )
    is_packed = any(isinstance(m, MLPExperts) and m.storage.is_packed for m in model.modules())
    if is_packed and _partitions(trainer):
        raise ValueError(
            "ZeRO 3 cannot partition packed experts; use stage 2 or FSDP2, or leave quantize out"
        )


def prepare(trainer: Any) -> None:
    """Before the trainer shards the model."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        baseline.settle(trainer.model)  # A shard's checksum will not tell what has changed.
    if _partitions(trainer):
        from deepspeed.utils import set_z3_leaf_module

        # A layer reads its children's parameters without calling them, so it is gathered whole.
        for layer in (m for m in trainer.model.modules() if isinstance(m, SparseMLP)):
            set_z3_leaf_module(layer, True)
            layer.register_forward_pre_hook(_with_input_gradient)


def _with_input_gradient(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """ZeRO 3 reduces a leaf's gradients once its input has one, or else before they exist."""
    if not (torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())):
        return None
    if not args:
        raise ValueError("under ZeRO 3, pass an MoE layer its input by position, not by keyword")
    return None if args[0].requires_grad else (args[0].detach().requires_grad_(), *args[1:])


@contextmanager
def adapters_gathered(model: nn.Module) -> Iterator[None]:
    """Under ZeRO 3, all that an adapter's folder holds or describes. Every rank must enter it."""
    tensors: list[Tensor] = []
    if any(map(is_partitioned, model.parameters())):
        tensors += [p for p in model.parameters() if p.requires_grad]
        tensors += [*changes.changed_tensors(base_of(model)).values(), *_embeddings(model)]
    with _gathered(tensors):
        yield


@contextmanager
def whole_state(model: nn.Module, writes: bool) -> Iterator[dict[str, Tensor] | None]:
    """Under ZeRO 3, the state dict on the CPU of the rank that writes. Every rank must enter it."""
    if not any(map(is_partitioned, model.parameters())):
        yield None
        return
    state, copies = model.state_dict(keep_vars=True), {}
    for tensor in dict.fromkeys(state.values()):
        with _gathered([tensor]):
            copies[tensor] = tensor.detach().to("cpu", copy=True) if writes else tensor
    with _gathered(_embeddings(model)):
        yield {key: copies[tensor] for key, tensor in state.items()}


def shapes_of(model: nn.Module) -> dict[str, Tensor] | None:
    """Under ZeRO 3, a state dict with the whole shapes, which takes no memory."""
    if not any(map(is_partitioned, model.parameters())):
        return None
    state = model.state_dict(keep_vars=True).items()
    return {k: t.new_zeros(()).expand(vars(t).get("ds_shape", t.shape)) for k, t in state}


def _partitions(trainer: Any) -> bool:
    return bool(
        trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
    )


def _embeddings(model: Any) -> list[Tensor]:
    """Their size is the vocabulary's, and PEFT may save them."""
    base = base_of(model)
    ends = (
        (base.get_input_embeddings(), base.get_output_embeddings())
        if is_transformers_model(base)
        else ()
    )
    return [parameter for end in ends if end is not None for parameter in end.parameters()]


def _gathered(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    if not (partitioned := list(dict.fromkeys(filter(is_partitioned, tensors)))):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned)  # type: ignore[no-any-return]
