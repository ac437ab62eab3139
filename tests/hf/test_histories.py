"""Whatever was done to a model, a folder gives what was saved there, or what it held before.

The machine uses only public names. On a mesh each rank runs it, and makes the same moves.
"""

import shutil
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import moe_torch
from moe_torch import hf
from tests.distributed.ranks import mesh_of, run
from tests.hf import disk
from tests.hf.folders.samples import contents, logits, small, stock
from tests.hf.models import batch, transformers

peft = pytest.importorskip("peft", minversion="0.22")

FAMILIES = ["qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss"]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
WAYS = st.sampled_from([{}, {}, {"quantize": "int8"}, {"offload": True}])
PARTS = {
    "router": ("gate.weight", "router.weight"),
    "norm": ("norm.weight",),
    "embedding": ("embed_tokens.weight",),
}
CHANGES = st.sampled_from(
    [
        *(("adapt", kind) for kind in ("ours", "ours", "attention", "experts")),
        *(("unfreeze", part) for part in PARTS),
        *(("configure", setting) for setting in ("top_k", "top_k", "bias", "capacity")),
        *[("train", None)] * 4,
        *(("choose", kind) for kind in ("copies", "lora")),
        ("prune", None),
        ("freeze", None),
        ("round", "int8"),
        ("round", "mxfp4"),
        ("pack", "int8"),
        ("merge", False),
        ("merge", True),
    ]
)
CALLS = st.sampled_from([*["fitting"] * 5, "trainer", "save_pretrained", "method", "save_lora"])
FAULTS = st.none() | st.tuples(st.sampled_from(disk.KINDS), st.integers(0, 30))


class Saved(NamedTuple):
    logits: torch.Tensor
    is_stock: bool  # Whether transformers or PEFT alone must give them.
    base: Path | None = None  # An adapter has one.


def is_close(actual, expected):
    return torch.allclose(actual, expected, rtol=1e-3, atol=2e-4)


def is_rounded(model):
    return any(m.precision for m in model.modules() if isinstance(m, moe_torch.MLPExperts))


class Histories(RuleBasedStateMachine):
    def __init__(self, home, seen):
        super().__init__()
        self.is_shared = dist.is_initialized()
        self.is_first = not self.is_shared or dist.get_rank() == 0
        seen["histories"] += 1
        self.home, self.seen, self.folders = home / str(seen["histories"]), seen, {}

    def wait(self):
        if self.is_shared:
            dist.barrier()

    def teardown(self):
        self.wait()
        if self.is_first:
            shutil.rmtree(self.home, ignore_errors=True)

    @initialize(family=st.sampled_from(FAMILIES), way=WAYS, shards=st.booleans())
    def start(self, family, way, shards):
        layers = {"num_hidden_layers": 2 if family == "deepseek_v3" else 1}
        model, source = small(family, 32, **layers), self.home / "source"
        if self.is_first:
            model.save_pretrained(source, max_shard_size="40KB" if shards else "1GB")
        self.wait()
        self.folders[source] = Saved(logits(model), True)
        self.load(0, way)

    @rule(number=st.integers(0, 5), way=WAYS)
    def load(self, number, way):
        folder = list(self.folders)[-number % len(self.folders)]
        if self.is_shared:
            way = {**way, "offload": False, "mesh": mesh_of(ep=2)}
        with suppress(ValueError) if hasattr(self, "model") else nullcontext():
            self.model = hf.from_pretrained(folder, **way)
            self.source = self.folders[folder].base or folder
            if "quantize" not in way:
                assert is_close(logits(self.model), self.folders[folder].logits)

    @rule(
        changes=st.lists(CHANGES, min_size=1, max_size=6),
        call=CALLS,
        where=st.sampled_from(["new", "new", "source", "older"]),
        mismatch=st.sampled_from([True, False]),
        shards=st.booleans(),
        fault=FAULTS,
    )
    def change_and_save(self, changes, call, where, mismatch, shards, fault):
        for name, argument in changes:
            before = logits(self.model.eval())
            try:
                getattr(self, name)(argument)
            except ValueError:
                assert torch.equal(logits(self.model.eval()), before), "a refusal changed the model"
        older = list(self.folders)[-1]
        self.seen["folders"] += 1
        new = self.home / str(self.seen["folders"])
        self.save(
            call,
            {"new": new, "source": self.source, "older": older}[where],
            mismatch,
            shards,
            fault,
        )

    def adapt(self, kind):
        torch.manual_seed(0)
        if kind == "ours":
            moe_torch.add_lora(self.model, 2, 4)
        elif not self.is_peft:
            targets = {"target_parameters": BOTH} if kind == "experts" else {}
            config = peft.LoraConfig(r=2, target_modules=["o_proj"], **targets)
            self.model = peft.get_peft_model(self.model, config)

    def chosen(self, fewer):
        """All but so many of each layer's experts, by a profile."""
        with moe_torch.profile_experts(self.model) as profile:
            logits(self.model.eval())
        return profile.select(keep=len(next(iter(profile.values())).counts) - fewer)

    def choose(self, kind):
        torch.manual_seed(0)
        chosen = {name: kept[:2] for name, kept in self.chosen(0).items()}
        if kind == "copies":
            moe_torch.train_experts(self.model, chosen)
        else:
            moe_torch.add_lora(self.model, 2, 4, experts=chosen)

    def prune(self, _):
        moe_torch.prune_experts(self.model, self.chosen(1))

    def unfreeze(self, part):
        for name, parameter in self.model.named_parameters():
            if name.endswith(PARTS[part]):
                parameter.requires_grad_()
        self.train(None)

    def freeze(self, _):
        for name, parameter in self.model.named_parameters():
            if "lora_" not in name and ".adapter." not in name:
                parameter.requires_grad_(False)

    def configure(self, setting):
        if setting == "top_k":
            self.seen["top_k"] += 1
            moe_torch.configure_routers(self.model, top_k=1 + self.seen["top_k"] % 3)
        elif setting == "bias":
            hf.replace_moe_layer(self.model, bias_rate=0.05)
            self.train(None)
        elif not self.is_shared:  # A capacity counts each rank's tokens, so layouts differ.
            hf.replace_moe_layer(self.model, capacity_factor_eval=0.5, min_capacity=1)

    def round(self, format):
        moe_torch.set_expert_precision(self.model, format)

    def pack(self, format):
        moe_torch.quantize_experts(self.model, format)

    def train(self, _):
        loss = self.model.train()(**batch(1)).loss
        if loss.requires_grad:
            loss.backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    if self.is_shared and not hasattr(parameter, "full_tensor"):
                        dist.all_reduce(parameter.grad)  # ddp would, which keeps the copies alike.
                    parameter -= 0.03 * parameter.grad.sign()
        self.model.zero_grad()
        with suppress(ValueError):  # The model may have no bias.
            moe_torch.update_bias(self.model)

    def merge(self, requantize):
        if self.is_peft:
            self.model = self.model.merge_and_unload()
        else:
            moe_torch.merge_lora(self.model, requantize=requantize)

    def save(self, call, folder, mismatch, shards, fault):
        model, old = self.model.eval(), self.folders.get(folder)
        has_ours = any(".adapter." in name for name, _ in model.named_parameters())
        if call == "fitting" or (call == "trainer" and self.is_shared):
            call = "save_lora" if has_ours else "method"
        is_adapter = call == "save_lora" or (call == "method" and self.is_peft)
        options = {"allow_stock_mismatch": mismatch}
        if call == "trainer":
            is_adapter = has_ours or self.is_peft
            arguments = transformers.TrainingArguments(
                self.home / "run", use_cpu=True, report_to=[]
            )
            trainer = transformers.Trainer(model, arguments)
        elif not is_adapter:
            options["max_shard_size"] = "30KB" if shards else "1GB"
        elif self.is_shared:  # PEFT's own method would tell only the first rank of a failure.
            call = "save_lora"
        is_packed = any(p.dtype == torch.uint8 for p in model.parameters())
        is_packed |= "quantization_config" in (self.source / "config.json").read_text()
        is_chosen = any(name.endswith("adapter.indices") for name, _ in model.named_buffers())
        is_only_ours = is_packed or is_chosen or is_rounded(model)
        base_is_stock = self.folders[self.source].is_stock and not is_only_ours
        new = Saved(
            logits(model),
            not mismatch and (base_is_stock or not is_adapter),
            self.source if is_adapter else None,
        )
        if fault is not None and self.is_shared:
            fault = ("full disk", fault[1] // 2) if fault[1] % 2 == dist.get_rank() else None
        before = contents(folder)
        self.wait()
        try:
            with disk.failing(*fault) if fault else nullcontext():
                if call == "method":
                    model.save_pretrained(folder, **options)
                elif call == "trainer":
                    hf.attach(trainer).save_model(folder, **options)
                else:
                    getattr(hf, call)(model, folder, **options)
        except (ValueError, TypeError):
            self.wait()
            assert contents(folder) == before, "a refused save changed the folder"
            self.seen["refused"] += 1
            allowed = [old]
        except (OSError, disk.Stopped):
            self.seen["failed"] += 1
            allowed = [old, new]
        else:
            self.seen["adapter" if is_adapter else "whole"] += 1
            allowed = [new]
        self.wait()
        self.check(folder, allowed)
        self.wait()

    def check(self, folder, allowed):
        try:
            ours = logits(loaded := hf.from_pretrained(folder))
        except (ValueError, OSError):
            if None in allowed:
                return
            raise
        found = [each for each in allowed if each and is_close(ours, each.logits)]
        assert found, "the folder holds neither the saved model nor the one before it"
        if len(found) > 1:  # They compute the same, so the weaker promise holds.
            found = [found[0]._replace(is_stock=all(each.is_stock for each in found))]
        if len(allowed) > 1 or allowed[0] is not self.folders.get(folder):
            self.folders = {k: v for k, v in self.folders.items() if v.base != folder}
        self.folders[folder] = saved = found[0]
        if not self.is_shared:
            self.check_merging(folder, saved, loaded)
        if saved.is_stock:
            theirs = stock(saved.base or folder)
            if saved.base is not None:
                theirs = peft.PeftModel.from_pretrained(theirs, folder)
            if any(p.dtype == torch.uint8 for p in loaded.parameters()):
                # transformers rounds packed experts to bf16 as it expands them.
                state = moe_torch.dequantize_experts(loaded).state_dict()
                torch.testing.assert_close(
                    theirs.state_dict(), state, rtol=2**-7, atol=0, check_dtype=False
                )
            else:
                assert is_close(logits(theirs.eval()), saved.logits)
            self.seen["stock"] += 1

    def check_merging(self, folder, saved, loaded):
        """A merged folder has the base's own experts, even if loading had packed them."""
        pair = (folder, None) if saved.base is None else (saved.base, folder)
        shutil.rmtree(out := self.home / "merged", ignore_errors=True)
        hf.merge_adapter(*pair, out, allow_stock_mismatch=True)
        if saved.base is None or not any(p.dtype == torch.uint8 for p in loaded.parameters()):
            assert is_close(logits(hf.from_pretrained(out)), saved.logits)

    @property
    def is_peft(self):
        return isinstance(self.model, peft.PeftModel)


def explore(home, examples, start=0):
    seen = Counter()
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    chosen = settings(
        max_examples=examples, stateful_step_count=8, phases=[Phase.generate], **options
    )
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            run_state_machine_as_test(seed(start)(lambda: Histories(home, seen)), settings=chosen)
    finally:
        transformers.logging.enable_progress_bar()
    # A library that refused everything would pass all else.
    assert all(seen[outcome] for outcome in ("whole", "adapter", "stock", "failed", "refused")), (
        seen
    )
    return dict(seen)


@pytest.mark.parametrize("examples", [20, pytest.param(400, marks=pytest.mark.long)])
def test_on_one_process(examples, tmp_path):
    explore(tmp_path, examples)


@pytest.mark.long
def test_on_a_mesh(tmp_path):
    run(2, explore, home=tmp_path, examples=60)
