"""One layer's side of recording and replaying its choices."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moe_torch import internals
from moe_torch.layers.common.first_run import as_in_first_run
from moe_torch.layers.router import token_matching
from moe_torch.layers.router.rules import UNRECORDED


class Recording:
    """A layer's choices in a record.

    Attributes:
        calls: Each call's length, if the layer ran more than once in a forward of the model.
    """

    def __init__(self, indices: Tensor | None = None, tokens: Tensor | None = None) -> None:
        self._pieces = [] if indices is None else [(indices, tokens)]
        self.calls: list[int] = []
        self._lengths: list[int] = []

    def joined(self) -> tuple[Tensor, Tensor | None] | None:
        """``[..., sequence, k]``, and the tokens as ``tokens_of`` gives them, if known."""
        if len(self._pieces) > 1:
            indices, tokens = zip(*self._pieces, strict=True)
            known = all(piece is not None for piece in tokens)
            self._pieces = [(torch.cat(indices, -2), torch.cat(tokens, -2) if known else None)]
        return self._pieces[0] if self._pieces else None

    def add(self, indices: Tensor, modules: set[nn.Module]) -> None:
        if self._pieces and (rows := self._pieces[0][0].shape[:-2]) != indices.shape[:-2]:
            raise ValueError(
                f"record_routing joins forwards along the sequence, but the batch changed from "
                f"{tuple(rows)} to {tuple(indices.shape[:-2])}; "
                "record each batch in a with block of its own"
            )
        if self._pieces and (slots := self._pieces[0][0].shape[-1]) != indices.shape[-1]:
            raise ValueError(
                f"record_routing joins forwards along the sequence, but a token's slots changed "
                f"from {slots} to {indices.shape[-1]}; record each in a with block of its own"
            )
        for outermost in internals.running_calls(modules)[-1:]:
            if self in outermost.notes:
                self.calls = self._lengths
            outermost.notes[self] = True
        batch = token_matching.running_batch(modules, indices.shape[:-1])
        self._pieces.append((indices, None if batch is None else batch.tokens))
        self._lengths.append(indices.shape[-2])


class Replay:
    """A layer's indices inside one ``replay_routing`` block.

    Where the recorded and the running tokens are both known, sequences are matched by them.
    Otherwise, and in cached decoding, forwards take the positions in turn. With a recording's
    ``calls``, positions belong to no one sequence, and mean something only in the same pieces.
    """

    def __init__(
        self,
        layer: str,
        indices: Tensor,
        tokens: Tensor | None,
        calls: Sequence[int],
        modules: set[nn.Module],
    ) -> None:
        self.layer, self._indices, self._modules = layer, indices, modules
        self._tokens, self._calls = None if calls else tokens, tuple(calls)
        self._pieces = set(itertools.pairwise(itertools.accumulate(calls, initial=0)))
        self.began_in_backward = internals.in_backward()
        self._cursor: int | None = 0  # None after a forward whose rows were not the record's.

    def take(self, logits: Tensor) -> Tensor:
        """A copy, as the record may be edited before backward, or come from inference mode."""
        shape = torch.atleast_2d(logits).shape[:-1]
        batch = token_matching.running_batch(self._modules, shape)
        if (
            batch is None
            and len(shape) == 2
            and shape[0] > 1
            and token_matching.has_input_ids(self._modules)
        ):
            warnings.warn(
                "the layers' tokens are not the model's input_ids, as under prompt tuning, so "
                "replay goes by position: keep the rows of record in their order and padding",
                stacklevel=1,
            )
        if batch is None or self._tokens is None or self._continues(batch):
            indices = self._in_turn(tuple(shape), one_more=self._tokens is None)
        else:
            indices = self._by_tokens(batch, self._tokens)
        return indices.to(logits.device, copy=True).view(*logits.shape[:-1], indices.shape[-1])

    def _continues(self, batch: token_matching.Batch) -> bool:
        if batch.has_past or not (batch.has_cache and self._cursor):
            return batch.has_past
        return self._lies_at(batch, self._cursor)

    def _lies_at(self, batch: token_matching.Batch, start: int) -> bool:
        """Whether the batch's tokens are the record's, row for row, from this position on."""
        if (key := (id(self._tokens), start)) not in batch.notes and self._tokens is not None:
            ids = batch.tokens[..., 0]
            batch.notes[key] = torch.equal(
                self._tokens[:, start : start + ids.shape[1], 0].to(ids), ids
            )
        return bool(batch.notes[key])

    def _by_tokens(self, batch: token_matching.Batch, tokens: Tensor) -> Tensor:
        shape, length = tuple(batch.tokens.shape[:2]), tokens.shape[1]
        if self._lies_at(batch, 0):
            self._cursor = shape[1] % length
            return self._indices[:, : shape[1]]
        if id(tokens) not in batch.notes:
            batch.notes[id(tokens)] = token_matching.match(batch.tokens, tokens)
        if isinstance(places := batch.notes[id(tokens)], Tensor):
            self._cursor, places = None, places.to(self._indices.device)
            found = self._indices.flatten(0, 1)[places.clamp(min=0)]
            return found.masked_fill(places[..., None] < 0, UNRECORDED)
        raise ValueError(
            f"row {places} of input_ids holds a sequence that record does not; replay the record "
            "of the rollout that made it. To replay by position, pass RoutingRecord(record.indices)"
        )

    def _in_turn(self, want: tuple[int, ...], one_more: bool) -> Tensor:
        """The next positions of the sequence; after the last, the first again."""
        if self._cursor is None:
            raise ValueError(
                "cached decoding under replay_routing needs the rows of record in their order, "
                "with their padding; index the record to match"
            )
        have = tuple(self._indices.shape[:-1])
        start, stop = self._cursor, self._cursor + want[-1]
        if self._calls and ((start, stop) not in self._pieces or sum(self._calls) != have[-1]):
            raise ValueError(
                f"layer {self.layer!r} runs more than once in a forward, so record replays only "
                f"whole and in the lengths that it was recorded in, but got {want[-1]} tokens at "
                f"position {start}; record a forward of the input that you will replay"
            )
        if one_more and start == 0 and want == (*have[:-1], have[-1] + 1):
            return functional.pad(self._indices, (0, 0, 0, 1), value=UNRECORDED)
        differentiable = torch.is_grad_enabled() or internals.in_function_forward()
        partial = want != have and differentiable and not self._calls
        if want[:-1] != have[:-1] or stop > have[-1] or partial:
            taken = f", of which {start} positions are used up" if start else ""
            raise ValueError(
                f"layer {self.layer!r} got tokens of shape {want}, but record has {have}{taken}; "
                "index the record or the input to match (generate() never routes its last token, "
                "so sequences[:, :-1] are its tokens)"
            )
        self._cursor = 0 if stop == have[-1] else stop
        return self._indices[..., start:stop, :]


def without_filler(indices: Tensor) -> Tensor:
    """An engine fills the rows for which it has no route with one number, which no top-k gives."""
    first = indices[..., :1]
    is_filler = (indices == first).all(-1, keepdim=True) if indices.shape[-1] > 1 else first < 0
    return indices.masked_fill(is_filler, UNRECORDED)


class Recorder:
    """A recorder sees each forward's choices, and can dictate them. A copy of it is blank."""

    def __init__(self) -> None:
        self.recordings: dict[Recording, set[nn.Module]] = {}  # With the recorded model's modules.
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
    def note(self, indices: Tensor) -> None:
        """Add a forward's choices, before dropping, to each open recording."""
        if not internals.in_backward():
            indices = torch.atleast_2d(indices).clone()
            for recording, modules in self.recordings.items():
                recording.add(indices, modules)
