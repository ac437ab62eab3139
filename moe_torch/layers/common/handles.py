"""A compiled graph can hand its operators tensors alone, so they find an object by its number."""

import uuid
import weakref
from typing import Any

import torch
from torch import Tensor

_LIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(value: object) -> tuple[int, Tensor]:
    """A number for ``value``, and the same as a tensor on the CPU."""
    number = uuid.uuid4().int >> 65  # Also unlike any in a graph that was exported.
    _LIVE[number] = value
    return number, torch.tensor(number, device="cpu")


def find(key: Tensor) -> Any:
    """The object with this key, or None if it is gone."""
    return _LIVE.get(int(key))
