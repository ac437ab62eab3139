"""The override in torchtitan's debug models, against the same models without it."""

import importlib
import runpy
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.attention.flex_attention import AuxOutput, create_mask

from tests import reference
from tests.distributed.ranks import Pool

pytest.importorskip("torchtitan")

from torchtitan.config.configs import TrainingConfig
from torchtitan.config.override import OverrideConfig, apply_overrides, parse_cli_imports
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat, parallelism_context
from torchtitan.distributed.utils import clip_grad_norm_
from torchtitan.models.common.activation import SiTUGLU
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.moe import MoE, RoutedExperts

long = pytest.mark.long
FLAVORS = {"qwen3": "debugmodel_moe", "deepseek_v3": "debugmodel", "gpt_oss": "debugmodel"}
REMATS = {
    "none": lambda: None,
    "default": activation_remat.DefaultActivationRematConfig,
    "full": activation_remat.FullActivationRematConfig,
}
TOKENS = 32
# Both sides round to bf16 between their products, at different places.
ROUNDING = 0.02


def dense_attention(q, k, v, *, block_mask, scale, **_):
    """Its attention kernels have no backward on a CPU, so both sides get this one."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    mask = create_mask(block_mask.mask_mod, 1, 1, q.shape[2], k.shape[2], "cpu")
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v, AuxOutput(lse=scores.logsumexp(-1))


def config_of(family, is_ours, parallelism=None):
    """Up to its first sparse layer. In a later one, rounding could change the choice of experts."""
    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    options = {"parallelism": parallelism or ParallelismConfig(), "attn_backend": "flex"}
    config = build(FLAVORS[family], seq_len=TOKENS, **options)
    del config.layers[1 + (family == "deepseek_v3") :]
    names = parse_cli_imports(["moe_torch.integrations.torchtitan.experts"] * is_ours)
    assert len(apply_overrides(OverrideConfig(imports=names), config)) == is_ours
    return config


def assert_near(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if not name.endswith("gate.bias"):
            assert (actual[name] - value).norm() <= ROUNDING * value.norm(), name
            continue
        # Its gradient is a sum that mostly cancels, so it is judged as one more column of weights.
        column = expected[name.replace("bias", "weight")].norm(dim=0).max()
        assert (actual[name] - value).norm() <= ROUNDING * max(column, value.norm()), name


@pytest.mark.parametrize("family", FLAVORS)
def test_its_moe_has_the_same_keys_outputs_and_gradients_and_saves_less(family):
    results, sizes = [], []
    for is_ours in (False, True):
        _, config, _, _ = next(config_of(family, is_ours).traverse(MoE.Config))
        torch.manual_seed(0)
        moe = config.build().bfloat16()
        for parameter in moe.parameters():
            torch.nn.init.normal_(parameter, std=0.05)
        x = torch.randn(TOKENS, 256).bfloat16().requires_grad_()
        call = partial(moe, x, aux_loss_denominator=torch.tensor(TOKENS))
        y, size = reference.saved_bytes(call, moe.parameters())
        y.backward(torch.randn_like(y))
        found = {name: p.grad for name, p in moe.named_parameters()} | {"x": x.grad, "y": y}
        results.append({name: t.detach().float() for name, t in (moe.state_dict() | found).items()})
        sizes.append(size)
    assert_near(results[1], results[0])
    assert sizes[1] < 0.7 * sizes[0]


def test_experts_that_compute_something_else_are_refused():
    _, config, _, _ = next(config_of("qwen3", True).traverse(RoutedExperts.Config))
    config.activation_fn = SiTUGLU.Config()
    with pytest.raises(ValueError, match="cannot compute what SiTUGLU does"), torch.device("meta"):
        config.build()


def uneven_all_to_all(outputs, inputs, group=None):
    """gloo takes pieces of different sizes only as parts of one tensor."""
    sizes, joined = [[len(t) for t in side] for side in (outputs, inputs)], torch.cat(outputs)
    dist.all_to_all_single(joined, torch.cat(inputs), *sizes, group)
    for output, piece in zip(outputs, joined.split(sizes[0]), strict=True):
        output.copy_(piece)


@cache
def context_of(ranks, ep):
    """It is called only in the ranks' own processes."""
    parallelism_context.device_type, dist.all_to_all = "cpu", uneven_all_to_all
    FlexInnerAttention._compiled_flex_attn = dense_attention
    sizes = {"dp_replicate": 1, "dp_shard": ranks, "cp": 1, "tp": 1, "pp": 1, "ep": ep}
    return parallelism_context.ParallelismContext(
        **sizes, world_size=ranks, enable_sequence_parallel=False
    )


def run(ranks, function, **kwargs):
    """In new processes, as torch's caches confuse the equal meshes of two layouts."""
    with Pool(ranks) as pool:
        return [value for _, value in pool.run(function, **kwargs)]


class Run:
    """As its trainer builds and steps a model. The trainer itself needs a GPU."""

    def __init__(self, family, is_ours, ep, remat="none"):
        ranks = dist.get_world_size()
        self.parallelism = ParallelismConfig(
            data_parallel_shard_degree=ranks, expert_parallel_degree=ep
        )
        self.context = context_of(ranks, ep)
        with self.context.activate_spmd(), torch.device("meta"):
            model = config_of(family, is_ours, self.parallelism).build()
        self.model = model.parallelize(
            parallelism_context=self.context,
            training=TrainingConfig(mixed_precision_param="float32"),
            parallelism=self.parallelism,
            local_compile_regions=[],
            activation_remat=REMATS[remat](),
            dump_folder="",
        ).to_empty(device="cpu")
        with self.context.activate_spmd(), torch.no_grad():
            self.model.init_weights(buffer_device=torch.device("cpu"))
            for number, parameter in enumerate(self.model.parameters()):  # Alike in any layout.
                values = torch.randn(
                    parameter.shape, generator=torch.Generator().manual_seed(number)
                )
                values = values * 0.05 + (parameter.dim() == 1)
                parameter.copy_(
                    dist.tensor.distribute_tensor(
                        values, parameter.device_mesh, parameter.placements
                    )
                )
        for unit in (m for m in self.model.modules() if isinstance(m, dist.fsdp.FSDPModule)):
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum.
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.003, 0.9, foreach=False)

    def backward(self, step, microbatches):
        for number in range(dist.get_rank(), microbatches, dist.get_world_size()):
            ids = torch.randint(
                2000, (TOKENS + 1,), generator=torch.Generator().manual_seed(100 * step + number)
            )
            batch = {"input": ids[:-1], "labels": ids[1:], "positions": torch.arange(TOKENS)}
            with self.context.activate_spmd():
                inputs, labels, rest, _ = self.model.preprocess_inputs(
                    batch,
                    parallelism_context=self.context,
                    parallelism=self.parallelism,
                    global_routing_token_counts=torch.tensor([microbatches * TOKENS]),
                )
                loss = torch.nn.functional.cross_entropy(self.model(inputs, **rest).float(), labels)
                (loss / microbatches).backward()

    def train(self, steps, microbatches):
        for step in steps:
            self.backward(step, microbatches)
            assert clip_grad_norm_(list(self.model.parameters()), 0.5, foreach=False) > 0.5
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def whole(self, of=lambda parameter: parameter):
        return {name: of(p).full_tensor().detach() for name, p in self.model.named_parameters()}

    def state(self):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True)
        )


def compare_gradients(family, ep, remat):
    runs = [Run(family, is_ours, ep, remat) for is_ours in (True, False)]
    for each in runs:
        each.backward(0, dist.get_world_size())
    assert_near(*(each.whole(lambda parameter: parameter.grad) for each in runs))


@pytest.mark.parametrize(
    ("family", "ranks", "ep", "remat"),
    [
        ("qwen3", 1, 1, "default"),
        ("deepseek_v3", 2, 2, "default"),
        ("gpt_oss", 2, 2, "full"),
        pytest.param("deepseek_v3", 1, 1, "full", marks=long),
        pytest.param("gpt_oss", 1, 1, "none", marks=long),
        pytest.param("qwen3", 2, 1, "none", marks=long),
        pytest.param("qwen3", 4, 2, "none", marks=long),
        pytest.param("deepseek_v3", 4, 4, "full", marks=long),
    ],
)
def test_a_debug_model_has_the_same_gradients(family, ranks, ep, remat):
    run(ranks, compare_gradients, family=family, ep=ep, remat=remat)


def movement(is_ours, ep, microbatches, folder):
    """Of the weights in three steps. A run without the override has the same checkpoint."""
    first = Run("deepseek_v3", is_ours, ep)
    start = {name: value.clone() for name, value in first.whole().items()}
    dcp.save(first.train([0], microbatches).state(), checkpoint_id=folder)
    end = first.train([1, 2], microbatches).whole()
    for other in (is_ours, not is_ours):
        dcp.load(state := (resumed := Run("deepseek_v3", other, ep)).state(), checkpoint_id=folder)
        set_state_dict(
            resumed.model,
            resumed.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        if other == is_ours:
            torch.testing.assert_close(
                resumed.train([1, 2], microbatches).whole(), end, rtol=0, atol=0
            )
    return {name: end[name] - start[name] for name in start}


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=long)])
def test_three_steps_equal_one_process_without_it_and_resume(ranks, tmp_path):
    options = {"microbatches": 2 * ranks}
    expected = run(1, movement, is_ours=False, ep=1, folder=tmp_path / "a", **options)[0]
    assert_near(
        run(ranks, movement, is_ours=True, ep=2, folder=tmp_path / "b", **options)[0], expected
    )


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "in_torchtitan.py"))["main"](
        ["--tokens", "8"]
    )
    assert capsys.readouterr().out.count("MiB with ours") == 3
