"""Muon for stacked experts."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from moe_core import checks
from moe_torch.layers.common.init import is_dtensor, local_part
from moe_torch.layers.common.peft_wrappers import adapted_stack, peft_swaps_factors, unwrapped
from moe_torch.layers.experts.grouped_linear import GroupedLinear
from moe_torch.layers.experts.mlp import MLPExperts
from moe_torch.ops.torch_backend.cpu import has_instructions

_BATCH_ELEMENTS = 2**26  # Bounds the scratch memory of a step.
# By adjust_lr_fn, the factor on the learning rate of a matrix of these outputs and inputs.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
}


class _Stack(NamedTuple):
    """How a parameter holds its experts' matrices."""

    transposed: bool = False
    parts: int = 1  # 2 for a gate beside an up projection.
    interleaved: bool = False
    # PEFT keeps all experts' factors in one matrix: A in bands of rows, and B by columns in turn.
    flat: tuple[str, int] | None = None  # These are "A" or "B", and the number of experts.

    def by_expert(self, tensor: Tensor) -> Tensor:
        """A view of the parameter, or of its gradient, that counts the experts first."""
        if self.flat is None:
            return tensor
        factor, count = self.flat
        if factor == "A":
            return torch.unflatten(tensor, 0, (count, -1))
        return torch.unflatten(tensor, 1, (-1, count)).permute(2, 0, 1)

    def matrices(self, tensor: Tensor) -> Tensor:
        """A view ``[E, parts, outputs, inputs]``."""
        if tensor.dim() == 4:  # Under tensor_dim.
            return tensor.permute(0, 2, 3, 1) if self.transposed else tensor
        tensor = tensor.mT if self.transposed else tensor
        view: Tensor = tensor.unflatten(1, (-1, 2) if self.interleaved else (self.parts, -1))
        return view.transpose(1, 2) if self.interleaved else view


class Muon(Optimizer):
    """``torch.optim.Muon``, on each expert's gate, up and down matrix apart.

    A stack's matrices are orthogonalised in batches, and other matrices as torch does. Sharded
    parameters get the update of one process; where a matrix is cut, each rank that has a part of
    it orthogonalises the whole. Train biases, norms and embeddings with AdamW.

    Whole experts need no communication, and a cut matrix is gathered in bf16. ``save_checkpoint``,
    ``load_checkpoint`` and ``LoadBalancer`` take a list of optimizers.

    Args:
        params: Matrices and stacks of ``model``, after ``parallelize`` and ``fsdp``.
        model: Tells which parameters are stacks, and their layout.
        lr: As in ``torch.optim.Muon``, like the other arguments.

    Example:
        >>> from moe_torch import SparseMLP
        >>> layer = SparseMLP(4, 16, 32, router_loss=False)
        >>> optimizer = Muon(layer.experts.parameters(), model=layer, lr=0.02)
        >>> layer(torch.randn(5, 16)).sum().backward()
        >>> optimizer.step()

    Reference: Jordan et al., Muon, 2024; Liu et al., Muon is Scalable for LLM Training, 2025.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        model: nn.Module,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._stacks = dict(_stacks(model))
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        defaults.update(nesterov=nesterov, ns_coefficients=ns_coefficients, eps=eps)
        defaults.update(ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_names": self._names, "_stacks": self._stacks}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As for any optimizer, with parameters that ``model`` had when this was built."""
        super().add_param_group(param_group)
        try:
            self._check(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. With sharded ones, on every rank."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        for parameter, _ in work:
            if parameter.grad.is_sparse:
                raise ValueError(f"{self._names[parameter]} has a sparse gradient; use SparseAdam")
        for parameter, group in work:
            self._update(parameter, group)
        return loss

    def _check(self, group: dict[str, Any]) -> None:
        lr = group["lr"]
        checks.check_number("lr", lr.item() if isinstance(lr, Tensor) else lr, 0)
        for name in ("weight_decay", "momentum", "eps"):
            checks.check_number(name, group[name], 0)
        checks.check_int("ns_steps", group["ns_steps"], 0)
        checks.check_option("adjust_lr_fn", group["adjust_lr_fn"], _ADJUSTMENTS)
        if len(coefficients := group["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, got {coefficients!r}")
        for parameter in group["params"]:
            if parameter not in self._names:
                raise ValueError(
                    "params holds a parameter that model does not; build the optimizer after "
                    "parallelize and fsdp"
                )
            stack = self._stacks.get(parameter)
            if stack is not None and stack.flat is not None and is_dtensor(parameter):
                raise ValueError(
                    f"params holds {self._names[parameter]}, whose experts FSDP has cut across; "
                    "train it with AdamW, or adapt the experts with moe_torch.add_lora"
                )
            is_matrix = parameter.dim() == 2 and parameter not in self._stacks
            if not (is_matrix or self._stacks.get(parameter)) or parameter.is_complex():
                raise ValueError(
                    f"params holds {self._names[parameter]} of shape {tuple(parameter.shape)}, "
                    "which is neither a real matrix nor a stack of them in our layers; train it "
                    "with AdamW, or if it is a transformers model's experts, call "
                    "moe_torch.hf.replace_moe_layer first"
                )

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state, grad = self.state[parameter], parameter.grad
        if is_dtensor(grad) and grad.placements != parameter.placements:
            grad = grad.redistribute(placements=parameter.placements)
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        weight, box = local_part(parameter)
        grad, average = local_part(grad)[0], local_part(state["momentum_buffer"])[0]
        stack, shape = self._stacks.get(parameter), parameter.shape
        groups = _groups_with_other_parts(parameter, stack is not None)
        if stack is None:
            weight, grad, average = weight[None], grad[None], average[None]
        elif stack.flat is not None:
            weight, grad, average = map(stack.by_expert, (weight, grad, average))
            shape, box = weight.shape[1:], ()
        else:
            shape, box = shape[1:], box[1:]
        lr, momentum = float(group["lr"]), group["momentum"]
        experts = max(1, _BATCH_ELEMENTS // max(1, shape.numel()))
        for start in range(0, len(weight), experts):
            batch = slice(start, start + experts)
            direction = average[batch].lerp_(grad[batch], 1 - momentum)
            if group["nesterov"]:
                direction = grad[batch].lerp(direction, momentum)
            make = direction.new_zeros if groups else direction.new_empty
            update = make(len(direction), *shape, dtype=torch.bfloat16)
            own = update[(slice(None), *box)].copy_(direction)
            for others in groups:  # Zeros elsewhere, so the sum is exact however uneven the parts.
                dist.all_reduce(update, group=others)
            matrices = (stack or _Stack()).matrices(update)
            matrices.copy_(_orthogonalized(matrices.flatten(0, 1), group).view_as(matrices))
            rate = lr * _ADJUSTMENTS[group["adjust_lr_fn"]](*matrices.shape[2:])
            weight[batch].mul_(1 - lr * group["weight_decay"]).add_(own, alpha=-rate)


def _stacks(model: nn.Module) -> Iterator[tuple[Tensor, _Stack | None]]:
    """Each parameter that counts experts first. None stands for one that holds vectors."""
    for module in model.modules():
        if isinstance(module, GroupedLinear):
            yield from ((p, _Stack() if p.dim() == 3 else None) for p in module.parameters())
        yield from _peft_stacks(module)
        if not isinstance(module, MLPExperts):
            continue
        dims = module.storage.dims(module)
        for name, parameter in module.named_parameters():
            if len(dims.get(name, ())) == 2:
                yield parameter, None
            elif name in dims:
                first = (module.storage.names[0], "adapter.in_b", "adapter.in_weight")
                has_gate = module.gated and name in first
                transposed = module.transposed and not name.startswith("adapter.")
                yield parameter, _Stack(transposed, 1 + has_gate, has_gate and module.interleaved)


def _peft_stacks(wrapper: Any) -> Iterator[tuple[Tensor, _Stack | None]]:
    """The factors of PEFT's LoRA on stacked experts. Only converted experts tell their layout."""
    if (name := adapted_stack(wrapper)) is None:
        return
    experts = unwrapped(wrapper)
    for factor, linears in (("A", wrapper.lora_A), ("B", wrapper.lora_B)):
        stack = None
        if isinstance(experts, MLPExperts):
            is_swapped = peft_swaps_factors(experts, experts.transposed)
            has_gate = experts.gated and name == experts.storage.names[0]
            has_gate &= (factor == "A") == is_swapped  # That factor is on the output's side.
            flat = (factor, experts.num_experts)
            stack = _Stack(is_swapped, 1 + has_gate, has_gate and experts.interleaved, flat)
        yield from ((linear.weight, stack) for linear in linears.values())


def _groups_with_other_parts(parameter: Any, stacked: bool) -> list[dist.ProcessGroup]:
    """Those over which this rank's matrices are cut."""
    cuts = (getattr(cut, "dim", None) for cut in getattr(parameter, "placements", ()))
    axes = [axis for axis, dim in enumerate(cuts) if dim is not None and dim >= stacked]
    return [parameter.device_mesh.get_group(axis) for axis in axes]


def _orthogonalized(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """The quintic Newton-Schulz iteration on ``[batch, outputs, inputs]``, in bf16 like torch's."""
    a, b, c = group["ns_coefficients"]
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.contiguous()
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    x = x.mT if is_tall else x
    # The same sums, where a CPU would take a hundred times as long in bf16.
    dtype = torch.float32 if x.is_cpu and not has_instructions(x.dtype) else x.dtype
    for _ in range(group["ns_steps"]):
        x = x.to(dtype)
        gram = torch.bmm(x, x.mT).bfloat16().to(dtype)
        terms = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).bfloat16().to(dtype)
        x = torch.baddbmm(x, terms, x, beta=a).bfloat16()
    return (x.mT if is_tall else x).contiguous()
