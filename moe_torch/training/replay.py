"""Recording a model's choices of experts, and making it repeat them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from moe_core import checks
from moe_torch import internals
from moe_torch.layers.router.policy import RoutingPolicy
from moe_torch.layers.router.replay import Recording, Replay
from moe_torch.training.gates import find_gates
from moe_torch.training.record import Origin, RoutingRecord


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record the experts that each layer chooses inside the ``with`` block.

    Successive forwards are joined along the sequence, so cached decoding gives the record of the
    whole text. A checkpoint's recomputation adds nothing.

    Beam search, speculative decoding and decoding without a cache give records that match no
    sequence. Recording and replaying break a compiled graph.

    Example:
        >>> import torch
        >>> from moe_torch import SparseMLP
        >>> model = nn.Sequential(SparseMLP(4, 16, 32)).eval()
        >>> with record_routing(model) as record:
        ...     for length in (5, 1, 1):
        ...         y = model(torch.randn(3, length, 16))
        >>> record.indices["0"].shape
        torch.Size([3, 7, 2])
    """
    policies = {name: policy for name, (_, policy) in find_gates(model).items()}
    record, modules = RoutingRecord({}), set(model.modules())
    for name, policy in policies.items():
        record._origins[name] = Origin(policy.rules.num_experts, policy.ledger.numbering)
        record._recordings[name] = recording = Recording()
        policy.recorder.recordings[recording] = modules
    try:
        yield record
    finally:
        for name, policy in policies.items():
            del policy.recorder.recordings[record._recordings[name]]


@contextmanager
def replay_routing(model: nn.Module, record: RoutingRecord) -> Iterator[None]:
    """Make the forwards inside the ``with`` block use the recorded experts.

    Weights and gradients still come from the router's logits, and capacity still applies. In a
    transformers model each sequence finds its record by its ``input_ids``, so rows can be shuffled,
    left out, cut short, padded anew or packed. Otherwise a forward with gradients takes the whole
    record, and those without may take it piece by piece, as cached decoding does. One token past
    the record, the last of ``generate``, routes by itself.

    A checkpoint recomputes with its forward's experts, wherever the block and ``backward`` are,
    and whatever has become of the record.

    Other padding needs the 2-D ``attention_mask``, and packed rows need ``position_ids`` that start
    again at 0. With prompt tuning or ``inputs_embeds``, replay is by position. A sequence that was
    not recorded raises. Matching reads the ids on the host, once in each forward. A layer that runs
    several times in a forward replays only in the pieces that were recorded. A non-reentrant
    checkpoint that is not torch's is refused.

    Example:
        >>> import torch
        >>> from moe_torch import SparseMLP
        >>> layer, x = SparseMLP(4, 16, 32, router_loss=False), torch.randn(3, 5, 16)
        >>> with record_routing(layer) as record, torch.no_grad():
        ...     rollout = layer(x)
        >>> with replay_routing(layer, record[:2]):
        ...     layer(x[:2]).sum().backward()
    """
    gates = find_gates(model)
    recorders = [policy.recorder for _, policy in gates.values()]
    before = [recorder.replaying for recorder in recorders]
    # A checkpoint may enter this block again while its backward runs inside another.
    if any(before) and not internals.in_backward():
        raise ValueError("model is already replaying a record; leave that with block first")
    for recorder, replay in zip(recorders, _fit(record, gates, model), strict=True):
        recorder.replaying, recorder.has_replayed = replay, True
    try:
        yield
    finally:
        for recorder, earlier in zip(recorders, before, strict=True):
            recorder.replaying = earlier


def _fit(
    record: RoutingRecord, gates: dict[str, tuple[nn.Module, RoutingPolicy]], model: nn.Module
) -> list[Replay]:
    """Each layer's replay, once the record is known to suit all."""
    if not isinstance(record, RoutingRecord):
        raise TypeError(f"record must be a RoutingRecord, got {type(record).__name__}")
    recorded = record.indices
    if len(recorded) != len(gates) or not all(map(_same_layer, recorded, gates)):
        raise ValueError(
            f"record holds the layers {list(recorded)}, but model has {list(gates)}; "
            "record a forward of this model"
        )
    replays, modules, tokens = [], set(model.modules()), record._tokens()
    for (name, indices), (layer, (gate, policy)) in zip(
        recorded.items(), gates.items(), strict=True
    ):
        rules = policy.rules
        if policy.cannot_replay is not None:
            raise ValueError(f"replay_routing cannot work on {layer!r}: {policy.cannot_replay}")
        here = Origin(rules.num_experts, policy.ledger.numbering)
        origin = record._origins.get(name, here)
        k = rules.num_experts if rules.policy == "expert_choice" else rules.top_k
        if getattr(gate, "_has_own_choice", False):
            k = indices.shape[-1]  # Its choose is checked against the record.
        if (origin.num_experts, indices.shape[-1]) != (rules.num_experts, k):
            raise ValueError(
                f"record chose {indices.shape[-1]} of {origin.num_experts} experts in layer "
                f"{name!r}, but model chooses {k} of {rules.num_experts}"
            )
        if origin.numbering != here.numbering:
            raise ValueError(
                f"the experts of layer {name!r} may have been renumbered since record was made, "
                "by a LoadBalancer or by loading a checkpoint; record again. If record comes from "
                "a model that had today's weights, pass RoutingRecord(record.indices)"
            )
        checks.checked_indices(indices, rules.num_experts, f"record.indices[{name!r}]")
        replays.append(
            Replay(layer, indices, tokens[name], record._recordings[name].calls, modules)
        )
    return replays


def _same_layer(first: str, second: str) -> bool:
    """Whether two names differ only by wrappers, such as DDP's or PEFT's, around the model."""
    paths = ([p for p in internals.plain_name(name).split(".") if p] for name in (first, second))
    return all(a == b for a, b in zip(*map(reversed, paths), strict=False))
