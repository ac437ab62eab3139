"""``Router``: a linear projection to logits, and the policy that routes by them."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moe_core import Routing, checks
from moe_torch import internals
from moe_torch.layers.common.init import check_sizes, checked_factory, initialize, weight_std
from moe_torch.layers.router.custom_choice import (
    Call,
    Inputs,
    OwnChoice,
    RunningCall,
    write_refusal,
)
from moe_torch.layers.router.policy import BIAS_NAME, RoutingPolicy, keeping_fp32
from moe_torch.layers.router.rules import SETTINGS, Rules, loss_coefficients
from moe_torch.ops.wide_linear import wide_linear

# ``policy`` is the name of a child.
_ATTRIBUTES = frozenset(SETTINGS) - {"policy"}


class Router(internals.CastAwareModule):
    """Choose experts for each token: ``(x, mask) -> (logits, Routing)``.

    It computes in at least fp32, under autocast too. The logits that it returns and that enter its
    losses are those before noise; losses and counts are those before dropping. Train the losses
    with ``with_aux_loss``. For a rule of your own, subclass it and override ``choose``, and
    for one with state also ``update``.

    Each setting of the choice and the losses but ``policy`` is an attribute, which can be assigned
    as in ``configure_routers``.

    The quantile rule gives the same bits however the tokens were divided among ranks, and does not
    work with ``groups``. A loop that moves gradients out of ``.grad`` after each microbatch ends
    the ``"global"`` load each time. To keep it, move them in a
    ``register_post_accumulate_grad_hook``.

    A tensor that ``renumbering`` does not declare is refused, as is one that must change and is not
    in the state dict. A router with no tensor and no input of its own needs no declaration, if a
    trial shows that it treats all experts alike. ``renumbering = {}`` vouches for any other.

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
        noise_std: Of the Gaussian noise. Default: ``1 / num_experts ** 2``.
        capacity_factor_train: Drop what exceeds this multiple of an even load of the real tokens.
            ``None`` is dropless, or 1 under expert choice.
        capacity_factor_eval: The same in evaluation.
        min_capacity: The least capacity of an expert.
        drop_priority: ``"position"``, ``"weight"``, or ``"random"`` (position in evaluation).
        bias: Give the projection a learnt bias.
        bias_rate: Keep a selection bias, which ``update_bias`` moves by this much a step.
        bias_rule: ``"sign"``, or ``"quantile"``, which keeps a bias and solves for the one that
            would have evened out the last step. ``bias_rate`` is then the share of the way that
            it goes. Default: all of it.
        balance_coef: The weight of the balance loss. Default: 0.01, or 0 with a selection bias.
        sequence_balance_coef: The weight of a second balance loss, of each sequence.
        z_coef: The weight of the z loss. Default: 0.001, or 0 with a selection bias.
        balance_scope: Balance each ``"microbatch"``, each ``"sequence"``, or the ``"global"``
            batch: all ranks' tokens since this router's weight changed or its gradient was cleared.
        keep_fp32: Keep the parameters in fp32 when the model is cast to half precision.
        init_std: Of the weight. Default: ``sqrt(0.1 / hidden_size)``.
        backend: ``"auto"``, ``"torch"`` or ``"triton"``.

    Attributes:
        renumbering: For ``LoadBalancer``, a subclass maps each tensor or child that it adds to
            ``"indices"`` if it holds expert numbers, ``"rows"`` if its first dimension counts the
            experts, or ``"unchanged"``.

    Example:
        >>> logits, routing = Router(16, 8, 2, score="sigmoid")(torch.randn(5, 16))
        >>> logits.shape, routing.indices.shape
        (torch.Size([5, 8]), torch.Size([5, 2]))
    """

    renumbering: ClassVar[dict[str, str] | None] = None

    bias: nn.Parameter | None
    e_score_correction_bias: Tensor | None
    _has_own_choice = _has_state = False
    # In a converted model: the renumbering of each tensor that it has taken over, and the child
    # that projects, if the family has one.
    _pretrained: dict[str, str] | None = None
    _projection: str | None = None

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
        noise_std: float | None = None,
        capacity_factor_train: float | None = None,
        capacity_factor_eval: float | None = None,
        min_capacity: int = 4,
        drop_priority: str = "position",
        bias: bool = False,
        bias_rate: float | None = None,
        bias_rule: str = "sign",
        balance_coef: float | None = None,
        sequence_balance_coef: float = 0.0,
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
            noise_std=noise_std,
            capacity_factor_train=capacity_factor_train,
            capacity_factor_eval=capacity_factor_eval,
            min_capacity=min_capacity,
            drop_priority=drop_priority,
            bias_rate=bias_rate,
            bias_rule=bias_rule,
            sequence_balance_coef=sequence_balance_coef,
            balance_scope=balance_scope,
            backend=backend,
            **loss_coefficients(balance_coef, z_coef, bias_rate is not None or bias_rule != "sign"),
        )
        self._running = RunningCall()
        self._has_own_choice = type(self).choose is not Router.choose
        self._has_state = type(self).update is not Router.update
        self._inputs = Inputs.of(type(self).__name__, self.choose)
        coefficients = {"balance_coef": balance_coef, "z_coef": z_coef}
        self._default_losses = [name for name, value in coefficients.items() if value is None]
        if self._has_own_choice:
            internals.try_compiler()
        self.hidden_size, self.num_experts = hidden_size, num_experts
        self.keep_fp32, self.init_std = keep_fp32, init_std
        factory = checked_factory(device, dtype)
        if keep_fp32:
            factory["dtype"] = checks.wide_dtype(dtype or torch.get_default_dtype())
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        offsets = nn.Parameter(torch.empty(num_experts, **factory))
        self.register_parameter("bias", offsets if bias else None)
        selection = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer(BIAS_NAME, selection if rules.has_bias else None)
        self.policy = RoutingPolicy(rules, self)
        self._settings = _ATTRIBUTES
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new weight, and clear the biases and counters."""
        std = weight_std(self.hidden_size, self.init_std)
        biases = [(self.bias, 0.0), (self.e_score_correction_bias, 0.0)]
        initialize([(self.weight, std), *biases], stacked=False)
        self.policy.ledger.reset_parameters()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        sequence_ids: Tensor | None = None,
        _bias: Tensor | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Routing]:
        """Route ``x[..., hidden]``.

        Args:
            x: The tokens.
            mask: ``[...]``, True for a real token.
            sequence_ids: ``[...]``: in a loss of each sequence, tokens of a row with equal numbers
                are one sequence.
            **inputs: For ``choose``.
        """
        weight = self.weight
        policy: RoutingPolicy = internals.child(self, "policy")  # type: ignore[assignment]
        is_tokens = isinstance(x, Tensor) and x.is_floating_point() and x.dim()
        if not (is_tokens and x.shape[-1] == self.hidden_size and x.device == weight.device):
            checks.check_floating("x", x)
            checks.check_shape("x", x, (*x.shape[:-1], self.hidden_size), "with hidden_size last")
            checks.check_device("x", x, "the router", weight)
        if sequence_ids is not None and "sequence_ids" in self._inputs.names:
            inputs["sequence_ids"] = sequence_ids
        if "hidden_states" in self._inputs.names and "hidden_states" not in inputs:
            real = None if mask is None else checks.checked_mask(mask, "x", x)
            inputs["hidden_states"] = x if real is None else x.masked_fill(~real[..., None], 0)
        if inputs or self._inputs.required:
            self._inputs.check(type(self).__name__, inputs)
        own = self._own_choice(inputs) if self._has_own_choice else None
        if self._projection is None:
            logits = wide_linear(x, weight, self.bias, mask, policy.rules.backend)
        else:  # It is called, as PEFT may have adapted it.
            logits = getattr(self, self._projection)(x.to(weight.dtype)).to(
                checks.wide_dtype(x.dtype)
            )
        return logits, policy(logits, self, mask, bias=_bias, sequence_ids=sequence_ids, own=own)

    def choose(self, logits: Tensor, mask: Tensor | None, indices: Tensor | None = None) -> Routing:
        """Give each token its experts and their weights; here, as the settings say.

        An override can take more inputs, as keywords that the layer is then called with. One called
        ``hidden_states`` gets the router's own input, with zeros for padding. It can return any
        number of slots, and leave some empty with the index -1. Padding's slots are emptied
        afterwards, and then capacity, counts and losses apply. It runs again under checkpointing,
        so it must leave changes of state to ``update``, and draw only from torch's own generator.

        Capacity and the quantile rule take ``top_k`` for the mean number of slots. A result of the
        wrong shape, an index that is no expert's, or other indices than the replayed ones raise. On
        a GPU and in a compiled graph, the last two are assertions on the device.

        Args:
            logits: ``[..., experts]``, in at least fp32, with any noise.
            mask: ``[...]``, True for a real token. An override always gets one.
            indices: Under replay, the recorded choice: weigh it, and return it as it is.

        Example:
            >>> class Linear(Router):
            ...     def choose(self, logits, mask, indices=None):
            ...         indices = logits.topk(self.top_k).indices if indices is None else indices
            ...         return Routing(logits.gather(-1, indices.clamp(min=0)), indices)
            >>> Linear(16, 8, 2)(torch.randn(5, 16))[1].weights.shape
            torch.Size([5, 2])
        """
        rules = self._rules()
        if indices is not None:
            return rules.weigh(logits, mask, indices)
        logits = checks.checked_logits(logits)
        mask = None if mask is None else checks.checked_mask(mask, "logits", logits)
        return rules.choose(logits, self.e_score_correction_bias, mask, self.training, None)

    def add_loss(self, name: str, value: Tensor) -> None:
        """From inside ``choose``, add a loss that ``with_aux_loss`` trains.

        Args:
            name: Its key in ``losses`` of ``routing_stats``.
            value: One number, times its coefficient, and with padding left out.
        """
        self._call("add_loss").add_loss(type(self).__name__, name, value)

    def add_statistic(self, name: str, value: Tensor) -> None:
        """From inside ``choose``, report a value whose mean ``update`` is to get.

        Each training forward with a real token counts once, however it is recomputed.

        Args:
            name: Its key in ``statistics``.
            value: Of the same shape in each forward, and with padding left out. It is detached.
        """
        if not self._has_state:
            raise TypeError(
                f"{type(self).__name__} adds the statistic {name!r}, which nothing would read; "
                "give the class a method update(self, statistics)"
            )
        self._call("add_statistic").add_statistic(type(self).__name__, name, value)

    def update(self, statistics: dict[str, Tensor]) -> None:
        """Change the router's own buffers, once in a step. Here it does nothing.

        ``update_bias`` calls it without gradients, if a training forward has run since. Every rank
        gets the same values. Floating-point buffers of a class that overrides it stay in fp32 when
        the model is cast, and a recomputed forward sees them as its first run did.

        Checkpoints hold the buffers, and any statistics of an unfinished step. Changing a plain
        attribute here raises. Call ``update_bias`` before the load balancer or pruning.

        Args:
            statistics: The means of what ``add_statistic`` was given, over the step's forwards on
                all ranks, in at least fp32.

        Example:
            >>> from moe_torch import update_bias
            >>> class Centered(Router):
            ...     def __init__(self, *args, **options):
            ...         super().__init__(*args, balance_coef=0.0, z_coef=0.0, **options)
            ...         self.register_buffer("center", torch.zeros(self.num_experts))
            ...
            ...     def choose(self, logits, mask, indices=None):
            ...         self.add_statistic("mean", logits[mask].mean(0))
            ...         return super().choose(logits - self.center, mask, indices)
            ...
            ...     def update(self, statistics):
            ...         self.center.lerp_(statistics["mean"], 0.01)
            >>> router = Centered(16, 8, 2)
            >>> router(torch.ones(5, 16))[1].weights.sum().backward()
            >>> update_bias(router)
            >>> torch.allclose(router.center, 0.01 * router.weight.sum(1))
            True
        """

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, bias={self.bias is not None}"

    # Settings read and write the rules. Inside ``choose`` they and the buffers are the forward's,
    # also in a recomputation. A subclass may use a setting's name for a tensor or a child.

    _settings: frozenset[str] = frozenset()

    def __getattr__(self, name: str) -> Any:
        if name in self._settings:
            return getattr(self._rules(), name)
        if (
            self._has_own_choice
            and (call := self._running.get()) is not None
            and name in call.copies
        ):
            return call.copies[name]
        if self._projection is not None and name in ("weight", "bias"):
            return getattr(super().__getattr__(self._projection), name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "choose":
            raise TypeError(f"{type(self).__name__}.choose cannot be assigned; write a subclass")
        if (
            self._has_own_choice
            and (call := self._running.get()) is not None
            and name in call.copies
        ):
            raise ValueError(write_refusal(type(self).__name__, name))
        if name in self._settings and not isinstance(value, (nn.Parameter, nn.Buffer, nn.Module)):
            self._planned({name: value})()
        else:
            self._release(name)
            super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._release(name)
        super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._release(name)
        super().register_parameter(name, param)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._release(name)
        super().add_module(name, module)

    def _release(self, name: str) -> None:
        if name in self._settings:
            self._settings = self._settings - {name}

    def _rules(self) -> Rules:
        call: Call | None = self._running.get()
        return self.policy.rules if call is None else call.rules

    def _planned(self, settings: Mapping[str, Any]) -> Callable[[], None]:
        """Check a change of settings, and return what carries it out."""
        fixed = ("training", "hidden_size", "num_experts", "keep_fp32", "init_std")
        own = {k: v for k, v in settings.items() if k in vars(self) and k not in fixed}
        rest = {name: value for name, value in settings.items() if name not in own}
        rules = self.policy.rules.changed(type(self).__name__, rest)

        def carry_out() -> None:
            self.policy.rules = rules
            vars(self).update(own)

        return carry_out

    def _call(self, method: str) -> Call:
        if (call := self._running.get()) is None:
            raise RuntimeError(
                f"{type(self).__name__}.{method} works only inside choose, during a forward"
            )
        return call

    def _own_choice(self, inputs: Mapping[str, Any]) -> OwnChoice:
        every = dict(self.named_buffers())
        own = {name: t for name, t in every.items() if "." not in name and name != BIAS_NAME}
        nested = {name: t for name, t in every.items() if "." in name}
        owner = type(self).__name__
        return OwnChoice(owner, self.choose, inputs, self._running, own, nested, self._has_state)

    def _route_logits(self, logits: Tensor) -> Routing:
        """For ``moe_core.testing``, whose tokens are logits. They also give hidden states."""
        inputs, logits = {}, logits.to(checks.wide_dtype(logits.dtype))
        if "hidden_states" in self._inputs.names:
            columns = torch.arange(self.hidden_size, device=logits.device) % self.num_experts
            inputs["hidden_states"] = logits.detach().tanh()[..., columns].to(self.weight.dtype)
        own = self._own_choice(inputs) if self._has_own_choice else None
        routing: Routing = self.policy(logits, self, own=own)
        return routing

    def _intercept_cast(self, cast: internals.Cast) -> internals.Cast:
        own = self.buffers(recurse=False) if self._has_state else ()
        state = [t for t in own if t.is_floating_point() and t is not self.e_score_correction_bias]
        return keeping_fp32(cast, self.e_score_correction_bias, self.keep_fp32, state)
