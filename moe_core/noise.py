"""Noise on router logits, which makes tokens try other experts."""

import torch
from torch import Tensor

from moe_core import checks


def add_noise(
    logits: Tensor,
    policy: str,
    *,
    eps: float = 0.01,
    std: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Perturb logits; -inf stays -inf.

    Args:
        logits: ``[..., experts]``.
        policy: ``"jitter"`` multiplies by U(1 - eps, 1 + eps), and ``"gaussian"`` adds normal
            noise. Any letter case.
        eps: The width of the jitter, in ``[0, 1)``.
        std: Of the normal noise. The default, ``1 / experts ** 2``, reroutes almost no token
            among many experts.
        generator: The source of randomness. Default: torch's own.

    Example:
        >>> noisy = add_noise(torch.ones(4), "jitter", eps=0.1)
        >>> bool(((noisy - 1).abs() <= 0.1001).all())
        True

    Reference: Fedus et al., Switch Transformers, 2021, for jitter.
    """
    logits = checks.checked_logits(logits)
    policy = checked_noise_policy(policy, eps, std)
    return perturb(logits, policy, eps if policy == "jitter" else std, generator)


def perturb(
    logits: Tensor, policy: str, size: float | Tensor | None, generator: torch.Generator | None
) -> Tensor:
    """``add_noise`` without its checks. ``size`` is the policy's ``eps`` or ``std``."""
    if size is None:
        return logits + random_like(logits, generator, normal=True).div_(logits.shape[-1] ** 2)
    if policy == "jitter":
        return logits * random_like(logits, generator).mul_(2 * size).add_(1 - size)
    return logits + random_like(logits, generator, normal=True).mul_(size)


def checked_noise_policy(policy: str, eps: float, std: float | None, name: str = "policy") -> str:
    """Return the policy's name in lower case."""
    policy = policy.lower() if isinstance(policy, str) else policy
    checks.check_option(name, policy, ("jitter", "gaussian"))
    checks.check_number("eps", eps, 0, 1)
    if std is not None:
        checks.check_number("std", std, 0)
    return policy


def random_like(like: Tensor, generator: torch.Generator | None, *, normal: bool = False) -> Tensor:
    """Uniform or normal numbers in the shape of ``like``."""
    draw = torch.randn if normal else torch.rand
    if generator is None:  # Even generator=None fails to compile with dynamic shapes.
        return draw(like.shape, dtype=like.dtype, device=like.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r}")
    if generator.device.type != like.device.type and not like.is_meta:
        raise ValueError(
            f"generator is on {generator.device} but the tensor is on {like.device}; "
            f"pass torch.Generator({like.device.type!r})"
        )
    return draw(like.shape, dtype=like.dtype, device=like.device, generator=generator)
