"""What must change in a router when its experts are given other numbers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_core import routing_map
from moe_torch import internals
from moe_torch.layers.router.custom_choice import Call
from moe_torch.layers.router.policy import BIAS_NAME

_ROLES = ("indices", "rows", "unchanged")


class RouterTensors(NamedTuple):
    """By name: those with a row for each expert, and those that hold expert numbers."""

    rows: dict[str, Tensor]
    indices: dict[str, Tensor]


def renumber_indices_(indices: Tensor, old_of_new: Tensor) -> None:
    new_of_old = old_of_new.argsort().to(indices.device)
    indices.copy_(torch.where(indices < 0, indices, new_of_old[indices.long().clamp(min=0)]))


def router_tensors(layer: str, router: Any) -> RouterTensors:
    """Of a ``Router``, or a ``ValueError`` if it cannot follow a renumbering."""
    who, declared = f"the router of {layer} ({type(router).__name__})", router.renumbering
    if declared is not None and not (
        isinstance(declared, dict) and all(role in _ROLES for role in declared.values())
    ):
        raise ValueError(f"{who} has renumbering={declared!r}; map names to one of {_ROLES}")
    tensors, unsaved = _tensors_of(router)
    roles: dict[str, str | None] = dict.fromkeys(("weight", "bias", BIAS_NAME), "rows")
    roles |= router._pretrained or {}
    for name, role in (declared or {}).items():
        if not (keys := [key for key in tensors if f"{key}.".startswith(f"{name}.")]):
            raise ValueError(f"{who} names {name!r} in renumbering, but has no such tensor")
        roles |= dict.fromkeys(keys, role)
    found, count = RouterTensors({}, {}), router.num_experts
    for key, tensor in tensors.items():
        if (role := roles.get(key)) is None:
            raise ValueError(
                f"{who} has {key}, which cannot be renumbered until the class says how: set "
                f"renumbering = {{{key!r}: ...}} to one of {_ROLES}"
            )
        if role == "unchanged":
            continue
        if key in unsaved:
            raise ValueError(
                f"{who} keeps {key} out of its state dict, so a checkpoint would lose the new "
                "numbers; make it a persistent buffer"
            )
        if role == "rows" and tensor.shape[:1] != (count,):
            raise ValueError(f"{who} declares {key} as 'rows', but it has not {count} of them")
        if role == "indices" and not _holds_indices(tensor, count):
            raise ValueError(
                f"{who} declares {key} as 'indices', but it is not integers below {count}"
            )
        getattr(found, role)[key] = tensor
    if declared is None and router._has_own_choice and not _treats_experts_alike(router):
        raise ValueError(
            f"{who} may pick experts by their numbers, which would not follow them; keep such "
            "numbers in a buffer, and set renumbering = {'its_name': 'indices'} on the class, or "
            "{} if there are none"
        )
    return found


def _tensors_of(router: nn.Module) -> tuple[dict[str, Tensor], set[str]]:
    tensors: dict[str, Tensor] = dict(router.named_parameters())
    unsaved = set()
    for prefix, module in router.named_modules():
        if prefix.partition(".")[0] == "policy":
            continue
        plain = {name: v for name, v in vars(module).items() if isinstance(v, Tensor)}
        for name, tensor in (*module.named_buffers(recurse=False), *plain.items()):
            tensors[key := f"{prefix}.{name}".lstrip(".")] = tensor
            if name in plain or not internals.is_persistent(module, name):
                unsaved.add(key)
    return tensors, unsaved


def _holds_indices(tensor: Tensor, count: int) -> bool:
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        return False
    return torch.iinfo(tensor.dtype).max >= count - 1 and bool((tensor.long() < count).all())


@torch.no_grad()
def _treats_experts_alike(router: Any) -> bool:
    """Whether a trial on shuffled logits gives the shuffled choice. Extra inputs rule one out."""
    if router._inputs.names or router._inputs.takes_any:
        return False
    rules, device = router.policy.rules, router.weight.device
    generator = torch.Generator().manual_seed(0)
    count, groups = rules.num_experts, rules.groups[0] if rules.groups else 1
    logits = torch.randn(2, 32, count, generator=generator).to(device)
    bias = {BIAS_NAME: torch.zeros(count, device=device)} if rules.has_bias else {}
    own = router._own_choice({})

    def choose(logits: Tensor) -> Tensor:
        routing = own(Call(rules, {**own.buffers, **bias}), logits, None, None)
        return routing_map(routing, count)[0]

    was_training, router.training = router.training, False  # Without its noise.
    try:
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            expected = choose(logits)
            for _ in range(3):
                inside = torch.rand(groups, count // groups, generator=generator).argsort()
                starts = torch.randperm(groups, generator=generator)[:, None] * (count // groups)
                order = (starts + inside).flatten().to(device)
                if not torch.allclose(choose(logits[..., order]), expected[..., order], 1e-3, 1e-5):
                    return False
    finally:
        router.training = was_training
    return True
