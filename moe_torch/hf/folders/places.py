"""Which of a checkpoint's keys hold which experts, by transformers' own table of names."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_torch.hf import private_api
from moe_torch.layers.experts.mlp import MLPExperts

# llm-compressor's names for the experts of families whose own files are stacked.
_UNSTACKED = re.compile(r"(.*)\.(\d+)\.(gate_up|gate|up|down)_proj\.weight")


class Place(NamedTuple):
    """Where a stored weight belongs.

    Attributes:
        target: The name of the experts' parameter.
        expert: None for a stack of all experts.
        part: Its position among the ``parts`` matrices that lie one above the other.
        conversion: transformers' own, where it does more than to stack and join.
    """

    target: str
    expert: int | None = None
    part: int = 0
    parts: int = 1
    conversion: private_api.Conversion | None = None


class Places:
    def __init__(
        self, model: Any, experts: Mapping[str, MLPExperts], key_mapping: Any = None
    ) -> None:
        self.rename, self._experts = private_api.key_renamer(model, key_mapping), experts
        self._prefix = model.base_model_prefix
        self.targets = {f"{path}.{name}" for path, e in experts.items() for name in e.storage.names}

    def find(self, key: str) -> Place | None:
        """None for a weight that is not of the experts."""
        target, conversion = self.rename(key)
        if target in self.targets:
            if conversion is None:
                return Place(target)
            if not conversion.only_stacks:
                return Place(target, conversion=conversion)
            expert = int(re.findall(r"\.(\d+)\.", key)[-1])
            return Place(target, expert, conversion.part, conversion.parts)
        if (match := _UNSTACKED.fullmatch(target)) is None:
            return None
        path = next(
            (p for p in (match[1], f"{self._prefix}.{match[1]}") if p in self._experts), None
        )
        if path is None:
            return None
        experts = self._experts[path]
        parts = ("gate", "up") if experts.gated and match[3] in ("gate", "up") else (match[3],)
        name = experts.storage.names[match[3] == "down"]
        return Place(f"{path}.{name}", int(match[2]), parts.index(match[3]), len(parts))
