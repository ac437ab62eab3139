"""``Router``: a linear projection to logits, and the policy that routes by them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.layers.initialization import check_sizes, checked_factory, initialize, weight_std
from moe_torch.layers.padding import finite_padding
from moe_torch.layers.policy import BIAS_NAME, RoutingPolicy, keeping_fp32
from moe_torch.layers.rules import Rules, loss_coefficients
from moe_torch.ops.tensors import no_autocast


class Router(internals.CastAwareModule):
    """Choose experts for each token: ``(x, mask) -> (logits, Routing)``.

    It computes in at least fp32, under autocast too. The logits that it returns and that enter its
    losses are those before noise; losses and counts are those before dropping. Train the losses
    with ``with_aux_loss``.

    Args:
        hidden_size: The last dimension of ``x``.
        num_experts: Experts to choose from.
        top_k: Experts per token; under expert choice, the mean at a capacity factor of 1.
        policy: ``"top_k"``; ``"sinkhorn"``, which is plain top-k in evaluation; or
            ``"expert_choice"``, which is not causal.
        score: As in ``moe_core.route``, like ``normalize``, ``scale``, ``groups`` and
            ``group_score``.
        noise: ``"jitter"`` or ``"gaussian"``, in training only.
        noise_eps: The width of the jitter.
        capacity_factor_train: Drop what exceeds this multiple of an even load of the real tokens.
            ``None`` is dropless, or 1 under expert choice.
        capacity_factor_eval: The same in evaluation.
        min_capacity: The least capacity of an expert.
        drop_priority: ``"position"``, ``"weight"``, or ``"random"`` (position in evaluation).
        bias: Give the projection a learnt bias.
        bias_rate: Keep a selection bias, which ``update_bias`` moves by this much a step.
        balance_coef: The weight of the balance loss. Default: 0.01, or 0 with ``bias_rate``.
        z_coef: The weight of the z loss. Default: 0.001, or 0 with ``bias_rate``.
        balance_scope: Balance each ``"microbatch"``, each ``"sequence"``, or the ``"global"``
            batch: all ranks' tokens since this router's weight changed or its gradient was cleared.
        keep_fp32: Keep the parameters in fp32 when the model is cast to half precision.
        init_std: Of the weight. Default: ``sqrt(0.1 / hidden_size)``.
        backend: ``"auto"``, ``"torch"`` or ``"triton"``.

    Example:
        >>> logits, routing = Router(16, 8, 2, score="sigmoid")(torch.randn(5, 16))
        >>> logits.shape, routing.indices.shape
        (torch.Size([5, 8]), torch.Size([5, 2]))
    """

    bias: nn.Parameter | None
    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        policy: str = "top_k",
        score: str = "softmax",
        normalize: bool | None = None,
        scale: float = 1.0,
        groups: tuple[int, int] | None = None,
        group_score: str = "top2_sum",
        noise: str | None = None,
        noise_eps: float = 0.01,
        capacity_factor_train: float | None = None,
        capacity_factor_eval: float | None = None,
        min_capacity: int = 4,
        drop_priority: str = "position",
        bias: bool = False,
        bias_rate: float | None = None,
        balance_coef: float | None = None,
        z_coef: float | None = None,
        balance_scope: str = "microbatch",
        keep_fp32: bool = False,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(init_std, hidden_size=hidden_size)
        checks.check_option("bias", bias, (True, False))
        rules = Rules(
            num_experts,
            top_k,
            policy=policy,
            score=score,
            normalize=normalize,
            scale=scale,
            groups=groups,
            group_score=group_score,
            noise=noise,
            noise_eps=noise_eps,
            capacity_factor_train=capacity_factor_train,
            capacity_factor_eval=capacity_factor_eval,
            min_capacity=min_capacity,
            drop_priority=drop_priority,
            bias_rate=bias_rate,
            balance_scope=balance_scope,
            backend=backend,
            **loss_coefficients(balance_coef, z_coef, bias_rate),
        )
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.keep_fp32, self.init_std = keep_fp32, init_std
        factory = checked_factory(device, dtype)
        if keep_fp32:
            factory["dtype"] = checks.wide_dtype(dtype or torch.get_default_dtype())
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        offsets = nn.Parameter(torch.empty(num_experts, **factory))
        self.register_parameter("bias", offsets if bias else None)
        selection = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer(BIAS_NAME, None if bias_rate is None else selection)
        self.policy = RoutingPolicy(rules, self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new weight, and clear the biases and counters."""
        std = weight_std(self.hidden_size, self.init_std)
        biases = [(self.bias, 0.0), (self.e_score_correction_bias, 0.0)]
        initialize([(self.weight, std), *biases], stacked=False)
        self.policy.ledger.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Route ``x[..., hidden]``; ``mask[...]`` is True for a real token."""
        checks.check_floating("x", x)
        checks.check_shape("x", x, (*x.shape[:-1], self.hidden_size), "with hidden_size last")
        checks.check_device("x", x, "the router", self.weight)
        logits = wide_linear(x, self.weight, self.bias, mask)
        return logits, self.policy(logits, self, mask)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, bias={self.bias is not None}"

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        return keeping_fp32(cast, self.e_score_correction_bias, self.keep_fp32)


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    """A linear map of ``finite_padding(x, mask)`` in at least fp32, which saves ``x`` as it is."""
    dtype = checks.wide_dtype(torch.promote_types(x.dtype, weight.dtype))
    # Under autocast even fp32 takes the long way: torch.compile would narrow a plain backward.
    plain = x.dtype == weight.dtype == dtype and (mask is None or x.is_cpu)
    plain &= not torch.is_autocast_enabled("cpu" if x.is_meta else x.device.type)
    if plain:
        logits = functional.linear(finite_padding(x, mask), weight)
    elif not torch.is_grad_enabled() or internals.in_forward_mode():
        logits = _wide_product(x, weight, mask, dtype)
    else:
        logits = _Widen.apply(x, weight, mask, dtype)  # type: ignore[no-untyped-call]
    return logits if bias is None else logits + bias.to(dtype)


def _wide_product(x: Tensor, weight: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    with no_autocast(x):
        return functional.linear(finite_padding(x, mask).to(dtype), weight.to(dtype))


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mask: Any, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if weight.requires_grad else None, weight, mask)
        return _wide_product(x, weight, mask, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask = ctx.saved_tensors
        compiling = torch.compiler.is_compiling()
        wanted = ctx.needs_input_grad if compiling else internals.wanted_gradients(ctx)
        dx = d_weight = None
        with no_autocast(grad):
            if wanted[0]:
                dx = (grad @ weight.to(grad.dtype)).to(ctx.dtype)
            if wanted[1]:
                rows = finite_padding(x, mask).reshape(-1, x.shape[-1]).to(grad.dtype)
                d_weight = (grad.reshape(-1, grad.shape[-1]).T @ rows).to(weight.dtype)
        return dx, d_weight, None, None
