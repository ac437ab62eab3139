"""``ExpertProfile``: how much some data used each expert of a model."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from moe_core import ExpertUsage, checks, select_experts

_FORMAT, _VERSION = "moe_torch.ExpertProfile", 1


class ExpertProfile(Mapping[str, ExpertUsage]):
    """Maps each layer's name to its ``moe_core.ExpertUsage``, on the CPU.

    ``profile_experts`` fills one when its block ends.

    Args:
        layers: The usage, by the layer's name.
        groups: For each layer whose router has groups, how many.
    """

    def __init__(
        self, layers: Mapping[str, ExpertUsage], groups: Mapping[str, int] | None = None
    ) -> None:
        self._layers: dict[str, ExpertUsage] | None = dict(layers)
        self._groups = dict(groups or {})

    def __getitem__(self, layer: str) -> ExpertUsage:
        return self._filled()[layer]

    def __iter__(self) -> Iterator[str]:
        return iter(self._filled())

    def __len__(self) -> int:
        return len(self._filled())

    def __repr__(self) -> str:
        return f"ExpertProfile({list(self._layers or ())})"

    def select(
        self, *, keep: int | None = None, share: float | None = None, by: str | None = None
    ) -> dict[str, Tensor]:
        """The most used experts of each layer, for ``prune_experts`` and ``train_experts``.

        Args:
            keep: Select this many. A router with groups gets equally many from each.
            share: Or select the fewest that have this share of the layer's total, in ``(0, 1]``.
            by: ``"saliency"``, ``"weight"`` or ``"counts"``. Default: saliency with ``keep``, as
                in REAP, and weight with ``share``, as in ESFT.
        """
        by = ("saliency" if share is None else "weight") if by is None else by
        checks.check_option("by", by, ExpertUsage._fields)
        chosen = {}
        for name, usage in self.items():
            if not usage.counts.any():
                raise ValueError(
                    f"no token has reached {name or 'the layer'}, so the profile says nothing of "
                    "it; run the model inside the block of profile_experts"
                )
            groups = self._groups.get(name, 1) if share is None else 1
            try:
                with checks.named_as(scores=by):
                    scores = getattr(usage, by)
                    chosen[name] = select_experts(scores, keep=keep, share=share, groups=groups)
            except ValueError as error:
                raise ValueError(f"{name}: {error}".removeprefix(": ")) from None
        return chosen

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as JSON, to a file that is replaced only once the new one is whole."""
        layers = {
            name: {field: values.tolist() for field, values in usage._asdict().items()}
            | {"groups": self._groups.get(name, 1)}
            for name, usage in self.items()
        }
        content = {"format": _FORMAT, "version": _VERSION, "layers": layers}
        # Every rank has the same profile, and all of them may write it at once.
        partial = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(content, allow_nan=False) + "\n", encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that ``save`` or ``moe-torch inspect`` wrote."""
        label, data = f"path={os.fspath(path)!r}", Path(path).read_bytes()
        try:
            content = json.loads(data)
            if content["format"] != _FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if (version := content["version"]) <= _VERSION:
                layers = content["layers"].items()
                groups = {name: int(each["groups"]) for name, each in layers}
                return cls({name: _usage(each) for name, each in layers}, groups)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"{label} is not a whole file of ExpertProfile.save ({error!r})"
            ) from error
        raise ValueError(
            f"{label} has format version {version}, and this release reads up to {_VERSION}; "
            "upgrade moe-torch"
        )

    def _filled(self) -> dict[str, ExpertUsage]:
        if self._layers is None:
            raise RuntimeError("the profile is filled when the block of profile_experts has ended")
        return self._layers


def _usage(stored: Mapping[str, Any]) -> ExpertUsage:
    dtypes = zip(ExpertUsage._fields, (torch.int64, torch.float64, torch.float64), strict=True)
    usage = ExpertUsage(*(torch.tensor(stored[f], dtype=d, device="cpu") for f, d in dtypes))
    checks.check_counts("counts", usage.counts)
    for field in ("weight", "saliency"):
        checks.check_shape(field, getattr(usage, field), usage.counts.shape, "as counts")
    return usage
