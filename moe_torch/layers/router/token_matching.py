"""Which sequences a language model's forward holds, so that a record can be matched to them.

Trainers shuffle, split, pad and pack a rollout's rows, and only the token ids still say which is
which. They are read from the arguments of the model's running call, as transformers names them.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_torch import internals

PADDING = -1


class Batch(NamedTuple):
    """The running forward's tokens."""

    tokens: Tensor  # As from ``tokens_of``.
    has_cache: bool
    has_past: bool  # Its mask also covers earlier tokens.
    notes: dict[Any, Any]  # Storage that all layers of this forward share.


def tokens_of(
    input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
) -> Tensor:
    """``[batch, sequence, 2]``: each token's id or ``PADDING``, and 1 where its position is 0."""
    ids = input_ids.long()
    if attention_mask is not None:
        ids = ids.masked_fill(attention_mask.to(ids.device) == 0, PADDING)
    starts = torch.zeros_like(ids) if position_ids is None else position_ids.to(ids.device) == 0
    return torch.stack([ids, starts.expand_as(ids).long()], -1)


def running_batch(modules: set[nn.Module], shape: torch.Size) -> Batch | None:
    """Of the innermost call of one of ``modules`` that has ``input_ids`` of this shape."""
    for call in internals.running_calls(modules):
        if (key := (Batch, shape)) not in call.notes:
            call.notes[key] = _read(call, shape)
        if (batch := call.notes[key]) is not None:
            return batch  # type: ignore[no-any-return]
    return None


def has_input_ids(modules: set[nn.Module]) -> bool:
    """Whether a running call of one of ``modules`` has ``input_ids`` of any shape."""
    return any(
        _arguments(call).get("input_ids") is not None for call in internals.running_calls(modules)
    )


def match(tokens: Tensor, recorded: Tensor) -> Tensor | int:
    """For each token, its place among the recorded ones, or -1; or the first row without a match.

    A sequence matches a recorded one that starts with it, or with all of it but its last token,
    which ``generate`` never routes. Of several, the one in the same row goes first.
    """
    tokens, recorded = tokens.cpu(), recorded.cpu()
    places = torch.full(tokens.shape[:2], -1, device="cpu")
    known = list(_sequences(recorded))
    if not known:
        return 0
    ids = nn.utils.rnn.pad_sequence([s.ids for s in known], batch_first=True, padding_value=PADDING)
    lengths, rows = torch.tensor([[len(s.ids), s.row] for s in known], device="cpu").T
    for row, columns, wanted in _sequences(tokens):
        width = min(len(wanted), ids.shape[1])
        agree = ((ids[:, :width] == wanted[:width]) | (ids[:, :width] == PADDING)).all(1)
        fits = agree & (lengths >= len(wanted) - 1)
        if not fits.any():
            return row
        merit = fits * (1 + (lengths >= len(wanted)) + 2 * (rows == row))
        best = known[int(merit.argmax())]
        covered = min(len(wanted), len(best.ids))
        places[row, columns[:covered]] = best.row * recorded.shape[1] + best.columns[:covered]
    return places


class _Sequence(NamedTuple):
    row: int
    columns: Tensor
    ids: Tensor


def _sequences(tokens: Tensor) -> Iterator[_Sequence]:
    """A row's real tokens, cut wherever the positions start again."""
    for row, (ids, starts) in enumerate(tokens.mT):
        real = (ids != PADDING).nonzero()[:, 0]
        for columns in real.tensor_split(starts[real].nonzero()[:, 0].tolist()):
            if len(columns):
                yield _Sequence(row, columns, ids[columns])


def _arguments(call: internals.ModuleCall) -> dict[str, Any]:
    names = argument_names(type(call.module).forward)
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _read(call: internals.ModuleCall, shape: torch.Size) -> Batch | None:
    names = argument_names(type(call.module).forward)
    given = _arguments(call)
    ids, mask, positions = map(given.get, ("input_ids", "attention_mask", "position_ids"))
    # A part that is handed ids but not the model's own mask would see no padding.
    if "inputs_embeds" not in names or not isinstance(ids, Tensor) or ids.shape != shape:
        return None
    rows, length = shape if len(shape) == 2 else (0, 0)
    if not (rows and length):
        return None
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] >= length):
        mask = None
    if not (isinstance(positions, Tensor) and positions.shape in (shape, (1, length))):
        positions = None
    tokens = tokens_of(ids, None if mask is None else mask[:, -length:], positions)
    has_past = mask is not None and mask.shape[1] > length
    return Batch(tokens, given.get("past_key_values") is not None, has_past, {})


@functools.cache
def argument_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Of a module class's ``forward``, after ``self``, in their order."""
    return tuple(inspect.signature(forward).parameters)[1:]
