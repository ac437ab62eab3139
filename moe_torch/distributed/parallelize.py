"""``parallelize``: shard every sparse layer's experts over a mesh."""

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moe_core import checks
from moe_torch import internals
from moe_torch.distributed.dispatcher import ParallelDispatcher
from moe_torch.distributed.exchange.shared_seed import SharedSeed
from moe_torch.distributed.exchange.spare_plan import Borrowing
from moe_torch.distributed.gradients import support_loss_scalers
from moe_torch.distributed.mesh.agreement import check_same, gather, together
from moe_torch.distributed.mesh.foreign_shards import refuse_foreign_shards
from moe_torch.distributed.mesh.layout import Layout, check_mesh, merge, size_of, without
from moe_torch.distributed.mesh.meta_buffers import note_meta_buffers
from moe_torch.distributed.mesh.sharding import ExpertSharding, split_dim
from moe_torch.distributed.mesh.stages import note_stage
from moe_torch.distributed.mesh.sync import broadcast_state
from moe_torch.distributed.trainers import refuse_plain_ddp
from moe_torch.layers.common import baseline
from moe_torch.layers.common.peft_wrappers import unwrapped, variants
from moe_torch.layers.common.protocols import LAYOUT, Dim
from moe_torch.layers.experts.mlp import CHOSEN_ON_RANKS, MLPExperts
from moe_torch.layers.experts.weights import check_unsplit
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.layers.sparse_mlp import SparseMLP
from moe_torch.ops import fp8

DISPATCHERS = ("alltoall", "hierarchical", "allgather")
_TRIALS = (internals.try_collectives, internals.try_compiler, internals.try_ddp, internals.try_fsdp)

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    *,
    expert_dims: Sequence[str] = ("ep",),
    tensor_dim: str | None = None,
    replicated_dim: str | None = None,
    dispatcher: str = "alltoall",
    chunks: int = 1,
    pipeline_dim: str | None = None,
    sequence_dim: str | None = None,
    max_tokens: int | None = None,
    spare_experts: int = 0,
    flops_per_byte: float | None = None,
) -> Model:
    """Shard the experts of every ``SparseMLP`` in place, and return the model.

    Follow it with ``ddp`` or ``fsdp``, and only then build the optimizer. Each rank feeds its own
    tokens, any number of them, and gets the gradients of one process that runs every rank's batch
    as a microbatch and averages the losses. All ranks start from the first rank's weights; a model
    on the meta device stays there. Bad arguments raise the same error on every rank, before the
    model is changed.

    The experts' parameters become ``DTensor``s, and ``experts.local_expert_indices`` says which a
    rank holds. ``add_lora`` goes before or after this, but before ``ddp`` or ``fsdp``. Every
    dimension but ``replicated_dim`` carries different tokens, ``tensor_dim`` included.

    The host waits for the device once in each stage of the exchange, and once more with
    ``spare_experts``. Each chunk costs one more pass over the experts' weight gradients, so
    ``chunks`` pays with many tokens for each expert. ``max_tokens`` costs the bytes of
    ``"allgather"``.

    Nothing is borrowed while the load is within 5% of the mean. ``spare_experts`` refuses
    ``max_tokens``, a graph without breaks, and a schedule that splits backward, as its plan is made
    on the host. Packed and rounded experts refuse ``tensor_dim``.

    Args:
        model: The same on every rank of the mesh, or with ``pipeline_dim``, of one stage.
        mesh: With named dimensions. Experts are replicated over those not named below.
        expert_dims: The dimensions over which the experts are dealt out, in the mesh's order.
        tensor_dim: The dimension over which each expert's width is split. ``gate_up_proj`` then
            has the shape ``[E, 2, I, H]``.
        replicated_dim: The dimension whose ranks hold the same tokens, which then count once.
            It can also be ``tensor_dim``, or one of ``expert_dims``.
        dispatcher: ``"alltoall"`` sends a token to a rank once, however many of its experts live
            there. ``"hierarchical"`` does that along each of two ``expert_dims`` in turn, so a
            token also crosses to a node once. ``"allgather"`` sends every token to every rank.
        chunks: Send the tokens in this many parts, each while the experts work on another.
        pipeline_dim: The dimension whose ranks hold different layers. Call this for each stage,
            also for one without a sparse layer.
        sequence_dim: The dimension whose ranks hold pieces of the same sequences. It can also be
            ``tensor_dim``, or one of ``expert_dims``.
        max_tokens: Exchange this many rows whatever the load, so that the host never waits, as a
            CUDA graph needs. Every token then goes to every rank, and more tokens are an error.
        spare_experts: In each forward, let a rank borrow up to this many experts from busier ones.
            Their gradients go back to the owner, so parameters and checkpoints do not change.
        flops_per_byte: What a rank computes in the time that it sends a byte, by which a borrowed
            expert's weights are set against the work that it saves. Default: 2,000 on a GPU, 60 on
            a CPU.

    Example::

        mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "ep"))
        model = ddp(parallelize(model, mesh))
    """
    check_mesh(mesh)
    for attempt in _TRIALS:
        attempt()
    names = mesh.mesh_dim_names or ()
    stage = without(mesh, pipeline_dim if isinstance(pipeline_dim, str) else None)
    group = merge(stage, stage.mesh_dim_names or ()).get_group()
    with together(group):
        dims = _checked_dims(names, expert_dims, tensor_dim, replicated_dim)
        checks.check_option("dispatcher", dispatcher, DISPATCHERS)
        _check_roles(names, (*dims, tensor_dim), replicated_dim, pipeline_dim, sequence_dim)
        checks.check_int("chunks", chunks)
        if max_tokens is not None:
            checks.check_int("max_tokens", max_tokens)
        _check_spares(spare_experts, flops_per_byte, dims, max_tokens)
        if dispatcher == "hierarchical" and len(dims) != 2:
            raise ValueError(
                f"dispatcher='hierarchical' needs two expert_dims, such as ('node', 'local') of "
                f"node_mesh, got {dims}"
            )
        layers = _checked_layers(model, pipeline_dim is not None)
        for name, layer in layers.items():
            _check_fit(name, unwrapped(layer.experts), mesh, dims, tensor_dim, spare_experts)
    options: dict[str, Any] = {
        "expert_dims": dims,
        "tensor_dim": tensor_dim,
        "replicated_dim": replicated_dim,
    }
    options |= {"pipeline_dim": pipeline_dim, "sequence_dim": sequence_dim}
    facts = {
        **options,
        "max_tokens": max_tokens,
        "spare_experts": spare_experts,
        "flops_per_byte": flops_per_byte,
        "dispatcher": dispatcher,
        "chunks": chunks,
        **_settings(layers),
    }
    check_same({key: repr(value) for key, value in facts.items()}, group)

    layout = Layout(mesh, dims, tensor_dim, replicated_dim, pipeline_dim, sequence_dim)
    resume = baseline.suspend(model)
    broadcast_state(model, layout.mesh)
    vars(model)[LAYOUT] = layout
    note_stage(model, layout)
    support_loss_scalers()
    first = gather(uuid.uuid4().int, group)[0]  # So that layers of separate calls differ too.
    for number, layer in enumerate(layers.values(), first):
        experts: MLPExperts = unwrapped(layer.experts)  # type: ignore[assignment]
        sharding = experts.storage.sharding
        if not isinstance(sharding, ExpertSharding):  # Layers can share their experts.
            sharding = ExpertSharding(experts, layout)
            sharding.shard(experts)
            experts.storage = replace(experts.storage, sharding=sharding)
            experts.storage.mark_parameters(experts)
        borrowing = None
        if spare_experts and size_of(mesh, dims) > 1:
            borrowing = Borrowing(layer, layout, spare_experts, flops_per_byte)
        layer._dispatcher = moving = ParallelDispatcher(
            layer, sharding, number, dispatcher, chunks, max_tokens, borrowing
        )
        for policy in (m for m in layer.modules() if isinstance(m, RoutingPolicy)):
            policy.ledger.dispatcher = layer._dispatcher
        if moving.replicated is not None:
            SharedSeed(layer, moving.replicated, mesh.device_type)
    resume()
    refuse_plain_ddp()
    note_meta_buffers(model)
    refuse_foreign_shards(
        [model, *(m for layer in layers.values() for m in (layer, layer.experts))]
    )
    return model


def _checked_dims(
    names: tuple[str, ...],
    expert_dims: Sequence[str],
    tensor_dim: str | None,
    replicated_dim: str | None,
) -> tuple[str, ...]:
    if not isinstance(expert_dims, (tuple, list)):
        raise TypeError(f"expert_dims must be a tuple of names, like ('ep',), got {expert_dims!r}")
    for dim in expert_dims:
        checks.check_option("expert_dims", dim, names)
    checks.check_option("tensor_dim", tensor_dim, (None, *names))
    checks.check_option("replicated_dim", replicated_dim, (None, *names))
    dims = tuple(expert_dims)
    if dims != (ordered := tuple(name for name in names if name in dims)):
        raise ValueError(f"expert_dims={dims} must name each once, in the mesh's order: {ordered}")
    if tensor_dim in dims:
        raise ValueError(f"tensor_dim={tensor_dim!r} is also in expert_dims; give it one role")
    if not dims and tensor_dim is None:
        raise ValueError("expert_dims=() needs a tensor_dim, or there is nothing to shard")
    return dims


def _check_roles(
    names: tuple[str, ...],
    sharding: tuple[str | None, ...],
    replicated_dim: str | None,
    pipeline_dim: str | None,
    sequence_dim: str | None,
) -> None:
    checks.check_option("pipeline_dim", pipeline_dim, (None, *names))
    checks.check_option("sequence_dim", sequence_dim, (None, *names))
    if pipeline_dim is not None and pipeline_dim in (*sharding, replicated_dim, sequence_dim):
        raise ValueError(
            f"pipeline_dim={pipeline_dim!r} has another role too, but its ranks share no layer; "
            "give it only that one"
        )
    if sequence_dim is not None and sequence_dim == replicated_dim:
        raise ValueError(
            f"sequence_dim={sequence_dim!r} is also replicated_dim; its ranks hold either pieces "
            "of a batch or the same tokens"
        )


def _check_spares(
    spares: int, flops_per_byte: float | None, dims: tuple[str, ...], max_tokens: int | None
) -> None:
    checks.check_int("spare_experts", spares, 0)
    if flops_per_byte is not None:
        checks.check_number("flops_per_byte", flops_per_byte, 0)
    if spares and not dims:
        raise ValueError(f"spare_experts={spares} needs expert_dims, whose ranks would lend them")
    if spares and max_tokens is not None:
        raise ValueError(
            f"spare_experts={spares} waits for the load, and max_tokens never does; leave one out"
        )


def _checked_layers(model: nn.Module, is_stage: bool) -> dict[str, SparseMLP]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = {n or "model": m for n, m in model.named_modules() if isinstance(m, SparseMLP)}
    if is_stage and LAYOUT in vars(model):
        raise ValueError("model is already parallelized; call parallelize once")
    if not layers and not is_stage:
        raise ValueError(
            f"model ({type(model).__name__}) has no SparseMLP; build it with some, or convert it "
            "with moe_torch.hf.replace_moe_layer"
        )
    holders = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    wrapped = any(isinstance(m, DistributedDataParallel) for m in model.modules())
    for name, layer in layers.items():
        experts, *copies = variants(layer.experts)
        if copies:
            raise ValueError(
                f"PEFT keeps a copy of {name}.experts; leave them out of modules_to_save"
            )
        if not isinstance(experts, MLPExperts):
            raise TypeError(f"{name}.experts must be MLPExperts, got {type(experts).__name__}")
        experts.storage.check_in_memory("be sharded")
        if experts.adapter is not None and experts.adapter.indices is not None:
            raise ValueError(f"{name} trains only some of its experts; {CHOSEN_ON_RANKS}")
        if experts.storage.sharding is not None:
            raise ValueError(f"{name} is already parallelized; call parallelize once")
        if wrapped or any(isinstance(p, DTensor) for p in experts.parameters()):
            raise ValueError(f"{name} is already wrapped or sharded; call parallelize first")
        if any(holders[id(p)] > 1 for p in experts.parameters()):
            raise ValueError(
                f"{name}.experts has a parameter tied to another module's; share the whole "
                "experts module instead"
            )
    return layers


def _check_fit(
    name: str,
    experts: Any,
    mesh: DeviceMesh,
    dims: tuple[str, ...],
    tensor_dim: str | None,
    spares: int,
) -> None:
    ranks, parts = size_of(mesh, dims), size_of(mesh, [tensor_dim])
    if experts.num_experts % ranks:
        raise ValueError(
            f"the {ranks} ranks of expert_dims={dims} do not divide the {experts.num_experts} "
            f"experts of {name}"
        )
    if spares > experts.num_experts:
        raise ValueError(
            f"spare_experts={spares} is more than the {experts.num_experts} experts of {name}"
        )
    if experts.storage.is_packed and tensor_dim is not None:
        raise ValueError(
            f"{name} has packed experts, which tensor_dim={tensor_dim!r} cannot split; name that "
            "dimension in expert_dims instead"
        )
    declared = experts.storage.dims(experts)
    for key, _ in experts.named_parameters():
        if key not in declared:
            raise ValueError(f"{name}.experts has the parameter {key}, which cannot be sharded")
        own = declared[key]
        size = "hidden_size" if own[split_dim(own)] is Dim.HIDDEN else "intermediate_size"
        if getattr(experts, size) % parts:
            raise ValueError(
                f"the {parts} ranks of tensor_dim={tensor_dim!r} do not divide "
                f"{size}={getattr(experts, size)} of {name}"
            )
    if experts.storage.rounding is not None:
        check_unsplit(experts.precision, parts, name)
    elif experts.precision is not None:
        fp8.check_widths(experts.hidden_size, experts.intermediate_size // parts, name)


def _settings(layers: dict[str, SparseMLP]) -> dict[str, Any]:
    """What must match between ranks, beyond the tensors' shapes."""
    facts: dict[str, Any] = {}
    for name, layer in layers.items():
        experts: Any = unwrapped(layer.experts)
        for key in ("num_experts", "gated", "interleaved", "transposed", "dropout", "precision"):
            facts[f"{name}.experts.{key}"] = getattr(experts, key)
        # A function's repr holds its address.
        activation = getattr(experts.activation, "__qualname__", repr(experts.activation))
        facts[f"{name}.experts.activation"] = activation.partition(" at 0x")[0]
        facts[f"{name}'s trainable"] = [k for k, p in layer.named_parameters() if p.requires_grad]
        if isinstance(policy := layer._policy, RoutingPolicy):
            facts |= {f"{name}'s router's {key}": v for key, v in policy.rules.settings().items()}
    return facts
