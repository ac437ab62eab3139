"""One layer's side of recording and replaying its choices."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_torch import internals
from moe_torch.layers.repeats import as_in_first_run


class Recording:
    """A layer's choices in a record.

    Attributes:
        pieces: ``[..., sequence, k]`` each, to be joined along the sequence.
        calls: Each call's length, if the layer ran more than once in a forward of the model.
    """

    def __init__(self, pieces: list[Tensor], modules: Iterable[nn.Module] = ()) -> None:
        self.pieces = pieces
        self.calls: list[int] = []
        self._modules, self._lengths = set(modules), list[int]()

    def close(self) -> None:
        """Let go of the model."""
        self._modules = set()

    def add(self, indices: Tensor) -> None:
        if self.pieces and self.pieces[0].shape[:-2] != indices.shape[:-2]:
            raise ValueError(
                f"record_routing joins forwards along the sequence, but the batch changed from "
                f"{tuple(self.pieces[0].shape[:-2])} to {tuple(indices.shape[:-2])}; "
                "record each batch in a with block of its own"
            )
        forward = internals.notes_of_forward(self._modules)
        if self in forward:
            self.calls = self._lengths
        forward[self] = True
        self.pieces.append(indices)
        self._lengths.append(indices.shape[-2])


class Replay:
    """A layer's indices inside one ``replay_routing`` block.

    With a recording's ``calls``, positions belong to no one sequence, and mean something only in
    the same pieces.
    """

    def __init__(self, layer: str, indices: Tensor, calls: Sequence[int]) -> None:
        self.layer, self._indices, self._calls = layer, indices, tuple(calls)
        self._pieces = set(itertools.pairwise(itertools.accumulate(calls, initial=0)))
        self.began_in_backward = internals.in_backward()
        self._cursor = 0

    def take(self, logits: Tensor) -> Tensor:
        """A copy of the next positions of the sequence; after the last, the first again."""
        have, want = tuple(self._indices.shape[:-1]), tuple(torch.atleast_2d(logits).shape[:-1])
        start, stop = self._cursor, self._cursor + want[-1]
        if self._calls and ((start, stop) not in self._pieces or sum(self._calls) != have[-1]):
            raise ValueError(
                f"layer {self.layer!r} runs more than once in a forward, so record replays only "
                f"whole and in the lengths that it was recorded in, but got {want[-1]} tokens at "
                f"position {start}; record a forward of the input that you will replay"
            )
        differentiable = torch.is_grad_enabled() or internals.in_function_forward()
        partial = want != have and differentiable and not self._calls
        if want[:-1] != have[:-1] or stop > have[-1] or partial:
            taken = f", of which {start} positions are used up" if start else ""
            raise ValueError(
                f"layer {self.layer!r} got tokens of shape {want}, but record has {have}{taken}; "
                "index the record or the input to match (generate() never routes its last token, "
                "so train on sequences[:, :-1])"
            )
        self._cursor = 0 if stop == have[-1] else stop
        # The record may be edited before backward, or have been made in inference mode.
        piece = self._indices[..., start:stop, :].to(logits.device, copy=True)
        return piece.view(*logits.shape[:-1], piece.shape[-1])


class Recorder:
    """Sees each forward's choices, and can dictate them. A copy of it is blank."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.replaying: Replay | None = None
        self.has_replayed = False
        self._replayed_unseen = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def is_active(self) -> bool:
        return bool(self.recordings) or self.replaying is not None

    def replayed(self, logits: Tensor) -> Tensor | None:
        """The indices that these logits must use, if any."""
        if torch.compiler.is_compiling() and not self.has_replayed:
            return None
        indices: Tensor | None = self._replayed(logits)
        return indices

    def note(self, indices: Tensor) -> None:
        """Take the choices that followed, before dropping."""
        if self.recordings:
            self._note(indices)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _replayed(self, logits: Tensor) -> Tensor | None:
        indices: Tensor | None = as_in_first_run(self, lambda: self._first_run(logits))
        return indices

    def _first_run(self, logits: Tensor) -> Tensor | None:
        replay = self.replaying
        if internals.in_backward() and not (replay and replay.began_in_backward):
            if self._replayed_unseen:
                raise RuntimeError(
                    "a layer is being recomputed by a kind of checkpoint that does not show which "
                    "record its forward replayed; use torch.utils.checkpoint, or a reentrant one"
                )
            return None
        if replay is None:
            return None
        self._replayed_unseen |= internals.in_unknown_checkpoint()
        return replay.take(logits)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, indices: Tensor) -> None:
        if not internals.in_backward():
            indices = torch.atleast_2d(indices).clone()
            for recording in self.recordings:
                recording.add(indices)
