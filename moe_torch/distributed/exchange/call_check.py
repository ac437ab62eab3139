"""What ranks tell each other of a layer's call before its tokens move, and the checks of that.

Ranks that differ would hang, or exchange rows of another size or layer without an error.
"""

from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from moe_core import checks
from moe_torch import internals
from moe_torch.layers.common import handles

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
LAYER_BITS, COMPILED = 18, 2
NO_TOKENS = (
    "a compiled exchange needs a token on every rank; give an empty one a token whose mask is False"
)


class Form(NamedTuple):
    """Of a call. It travels as one number."""

    needs: int  # 1 if the tokens need a gradient, plus 2 if their weights do.
    mode: int  # 1 if the rank does not wait, or COMPILED. It then cannot follow the others' needs.
    dtype: int
    hidden: int
    slots: int
    grad_mode: int
    precision: int = 0  # Its place among those of set_expert_precision.
    layer: int = 0
    sums: int = 0  # 1 if backward sums the global load, plus 2 if it joins sequences.

    def packed(self) -> int:
        number = 0
        for value, bits in zip(self, _BITS, strict=True):
            number = number << bits | value % (1 << bits)
        return number

    @classmethod
    def unpacked(cls, number: int) -> "Form":
        return cls(*(number >> sum(_BITS[i + 1 :]) & (1 << b) - 1 for i, b in enumerate(_BITS)))


_BITS = (2, 2, 2, 20, 12, 1, 3, LAYER_BITS, 2)


class Caller(Protocol):
    """A dispatcher, as its headers see it."""

    key: Tensor

    def completed(self, form: Form) -> Form:
        """With ``precision``, ``layer`` and ``sums``. Raises if the layer must not run."""


def header_of(caller: Caller, form: Form, like: Tensor) -> Tensor:
    """The call as a number on the device of ``like``, which must be integers."""
    if torch.compiler.is_compiling():
        number: Tensor = _describe_op(caller.key, list(form[:7]), like)
        return number
    return like.new_full((1,), caller.completed(form).packed())


def read(sent: Tensor, received: Tensor, group: str) -> tuple[list[list[int]], int]:
    """Wait for ``[ranks, n + 1]`` headers that end in the form, and check them.

    Returns the n columns that were sent, the n received, and all ranks' ``needs``.
    """
    ranks, count = sent.shape[0], sent.shape[1] - 1
    if torch.compiler.is_compiling():
        flat, needs = _read_op(sent, received, group), 0
        for value in flat:
            internals.assume(value >= 0)
    else:
        flat, needs = _read(sent, received, group)
    return [flat[i * ranks : (i + 1) * ranks] for i in range(2 * count)], needs


def check(
    form: Tensor, tokens: int, group: str, ranks: int, limit: int | None, same: bool, then: Tensor
) -> Tensor:
    """Return ``then`` if the group's calls fit, with at most ``limit`` tokens, or the ``same``.

    With a limit the host does not wait: on a GPU, another rank's error is an assertion there.
    """
    own = torch.cat([form, form.new_full((1,), tokens)])[None]
    headers = internals.wait_for(internals.all_gather(own, ranks, group))
    if torch.compiler.is_compiling():
        copy: Tensor = _check_op(headers, tokens, group, limit, same, then)
        return copy
    _check(headers, tokens, group, limit, same)
    return then


def _read(sent: Tensor, received: Tensor, group: str) -> tuple[list[int], int]:
    if internals.moves_nothing(group):
        received = sent
    columns = torch.cat([sent[:, :-1], received], 1).T.tolist()
    needs = _check_forms([Form.unpacked(number) for number in columns.pop()], group)
    return [value for column in columns for value in column], needs


def _check(headers: Tensor, tokens: int, group: str, limit: int | None, same: bool) -> None:
    if internals.moves_nothing(group):
        counts = [tokens]
    elif limit is None or checks.is_readable(headers):
        numbers, counts = headers.T.tolist()
        _check_forms([Form.unpacked(number) for number in numbers], group)
    else:
        alike, counts = headers[:, : 1 + same], [tokens]
        internals.assert_on_device(
            (alike == alike[0]).all() & (headers[:, 1] <= limit).all(),
            "the ranks must call a sparse layer alike, each with at most max_tokens tokens",
        )
    if limit is not None and max(counts) > limit:
        raise ValueError(
            f"a rank has {max(counts)} tokens, but parallelize was given max_tokens={limit}; raise "
            "that, or feed fewer"
        )
    if same and len(set(counts)) > 1:
        raise ValueError(
            f"the ranks along replicated_dim must hold the same tokens, but have {counts} of "
            "them; feed them one batch, or leave replicated_dim out"
        )


def _check_forms(forms: list[Form], group: str) -> int:
    """Return the gradients that some rank wants, and that all must therefore help to return."""
    needs = max(form.needs & 1 for form in forms) | max(form.needs & 2 for form in forms)
    if len({form[1:] for form in forms}) == 1 and all(f.needs == needs for f in forms if f.mode):
        return needs
    ranks = dist.get_process_group_ranks(internals.group_named(group))
    if len({form.layer for form in forms}) > 1:
        apart = [rank for rank, f in zip(ranks, forms, strict=True) if f.layer != forms[0].layer]
        raise ValueError(
            f"ranks {ranks[0]} and {apart[0]} are in different sparse layers; every rank must run "
            "every layer of every batch, so give up a batch on all ranks or on none"
        )
    if len({form[2:6] for form in forms}) > 1:
        kinds = {
            f"{DTYPES[f.dtype]} rows of {f.hidden}, k={f.slots} and grad mode "
            f"{bool(f.grad_mode)}": r
            for f, r in zip(forms, ranks, strict=True)
        }
        found = "; ".join(f"rank {rank} has {kind}" for kind, rank in kinds.items())
        raise ValueError(f"the ranks must call a sparse layer alike, but {found}")
    if len({form.precision for form in forms}) > 1:
        raise ValueError(
            f"the ranks {ranks} run this layer's experts in different precisions; call "
            "set_expert_precision on every rank"
        )
    if len({form.mode for form in forms}) > 1:
        raise ValueError(
            f"only some of the ranks {ranks} run the exchange compiled, which orders its "
            f"collectives in another way. Compile it on all, within the recompile limit; and "
            f"{NO_TOKENS}"
        )
    if len({form.sums for form in forms}) > 1:
        raise ValueError(
            f"only some of the ranks {ranks} train a balance loss that sums over all of them; call "
            "train(), eval() and configure_routers on every rank"
        )
    raise ValueError(
        f"only some of the ranks {ranks} need a gradient of the layer's input or router, which "
        "torch.compile and max_tokens cannot follow; set requires_grad alike on every rank"
    )


@torch.library.custom_op("moe_torch::describe_call", mutates_args=())
def _describe_op(key: Tensor, form: list[int], like: Tensor) -> Tensor:
    return like.new_full((1,), handles.find(key).completed(Form(*form)).packed())


@torch.library.custom_op(
    "moe_torch::read_headers",
    mutates_args=(),
    schema="(Tensor sent, Tensor received, str group) -> SymInt[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _read_op(sent: Tensor, received: Tensor, group: str) -> list[int]:
    return _read(sent, received, group)[0]


@torch.library.custom_op("moe_torch::check_headers", mutates_args=())
def _check_op(
    headers: Tensor, tokens: int, group: str, limit: int | None, same: bool, then: Tensor
) -> Tensor:
    _check(headers, tokens, group, limit, same)
    return then.clone()


@_read_op.register_fake
def _(sent: Tensor, received: Tensor, group: str) -> list[int]:
    return [internals.unknown_size() for _ in range(2 * sent.shape[0] * (sent.shape[1] - 1))]


_describe_op.register_fake(lambda key, form, like: like.new_empty(1))
_check_op.register_fake(lambda *arguments: torch.empty_like(arguments[-1]))
