"""Ranks that hold the same tokens: each sends a slice to the experts, and all get every result."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_torch.distributed.exchanges import AllGather, Pending, start, wait


def take_slice(tokens: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's rows. Backward gathers, so that every rank gets the whole gradient."""
    slices = _Slices(len(tokens), mesh)
    return wait(start(tokens, slices.take, slices.join))


def gather(rows: Tensor, tokens: int, mesh: DeviceMesh) -> Tensor:
    """Undo ``take_slice``. The ranks get the same gradient, so backward only slices."""
    slices = _Slices(tokens, mesh)
    return wait(start(rows, slices.join, slices.take))


class _Slices:
    """Equal slices, of which the last ones can be short or empty."""

    def __init__(self, tokens: int, mesh: DeviceMesh) -> None:
        self._tokens, self._step, self._mesh = tokens, -(-tokens // mesh.size()), mesh

    def take(self, whole: Tensor) -> Pending:
        first = self._mesh.get_local_rank() * self._step
        return lambda: whole[first : first + self._step].detach()

    def join(self, rows: Tensor) -> Pending:
        pending = AllGather(self._mesh.get_group(), len(rows), self._step).dispatch(rows)
        return lambda: pending()[: self._tokens].detach()


class SharedSeed:
    """Hooks that make the ranks of ``mesh`` draw the same random numbers inside a layer.

    A slice's gradient comes from the rank that routed it, so it is right on the others only if
    their router noise was the same.
    """

    def __init__(self, layer: nn.Module, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._forks: list[ExitStack] = []
        layer.register_forward_pre_hook(self._enter, with_kwargs=True)
        layer.register_forward_hook(self._leave, always_call=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else kwargs.get("x", kwargs.get("hidden_states"))
        if not isinstance(x, Tensor):
            return  # The layer says what is wrong.
        seed = int(torch.randint(2**62, (), device="cpu")) if layer.training else 0
        mine = torch.tensor([[x.shape[:-1].numel(), seed]], device="cpu")
        exchange = AllGather(self._mesh.get_group(), 1, 1)
        counts, seeds = exchange.dispatch(mine.to(x.device, non_blocking=True))().T.tolist()
        if len(set(counts)) > 1:
            raise ValueError(
                f"the ranks along replicated_dim must hold the same tokens, but have {counts} of "
                "them; feed them one batch, or leave replicated_dim out"
            )
        if not layer.training:
            return
        devices = [] if x.is_cpu else [x.device]
        self._forks.append(fork := ExitStack())
        fork.enter_context(torch.random.fork_rng(devices, device_type=x.device.type))
        torch.default_generator.manual_seed(seeds[0])
        if devices:
            torch.get_device_module(x.device).manual_seed(seeds[0])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, *_: Any) -> None:
        if self._forks:
            self._forks.pop().close()
