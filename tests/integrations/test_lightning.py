"""``ExpertParallelStrategy`` and ``MoECallback``, in Lightning's own ``Trainer``."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from moe_torch import MoEBlock, with_aux_loss
from moe_torch.distributed import fsdp, load_checkpoint, parallelize
from tests.distributed.ranks import mesh_of, on_ranks, run
from tests.integrations import cases
from tests.integrations.cases import assert_close, plainly_trained, whole

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402
from lightning.pytorch.strategies import ModelParallelStrategy  # noqa: E402

from moe_torch.integrations.lightning import ExpertParallelStrategy, MoECallback  # noqa: E402

long = pytest.mark.long
WRAPPERS = {"ddp": {}, "fsdp": {"fsdp_units": [MoEBlock]}}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = cases.Model()

    def training_step(self, x):
        return {"loss": self.model(x)}

    def validation_step(self, x):
        self.log("loss", self.model(x), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return cases.optimizer_of(self)


def fit(strategy, folder, module=None, ranks=None, resume=None, **options):
    """Each step is an epoch, as Lightning resumes only at the start of one."""
    devices = dist.get_world_size() if dist.is_initialized() else 1
    if dist.is_initialized():
        cases.as_under_torchrun()
    size, module = cases.ACCUMULATION * (ranks or devices), module or Module()
    data = cases.batches(ranks or devices)

    def loader():
        own = data[trainer.current_epoch * size :][:size][trainer.global_rank :: devices]
        return DataLoader(own, batch_size=None)

    module.train_dataloader = module.val_dataloader = loader
    automatic = {"accumulate_grad_batches": size // devices, "gradient_clip_val": cases.CLIP}
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=strategy,
        max_epochs=cases.STEPS,
        callbacks=[saving, *options.pop("callbacks", ())],
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        log_every_n_steps=1,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **(automatic if module.automatic_optimization else {}) | options,
    )
    trainer.fit(module, ckpt_path=resume)
    return trainer


def state_of(trainer):
    return whole(trainer.lightning_module.model)


def trains_and_resumes(wrapper, folder):
    trainer = fit(ExpertParallelStrategy(2, **WRAPPERS[wrapper]), folder)
    assert_close(state_of(trainer), plainly_trained(dist.get_world_size()))
    assert trainer.callback_metrics["moe/max_over_mean"] > 1
    resumed = fit(
        ExpertParallelStrategy(2, **WRAPPERS[wrapper]), folder / "b", resume=folder / "step=1.ckpt"
    )
    assert resumed.global_step == cases.STEPS
    assert_close(state_of(resumed), state_of(trainer))
    loader = DataLoader(cases.batches(1), batch_size=None)
    early, late = (
        trainer.validate(trainer.lightning_module, loader, folder / f"step={n}.ckpt", False)
        for n in (1, 3)
    )
    assert late[0]["loss"] < early[0]["loss"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=long)])
def test_it_equals_one_process_and_resumes(ranks, wrapper, tmp_path):
    run(ranks, trains_and_resumes, wrapper=wrapper, folder=tmp_path)


def as_four(folder, size, **options):
    return state_of(fit(ExpertParallelStrategy(size), folder, ranks=4, **options))


@long
def test_it_resumes_on_another_number_of_ranks(tmp_path):
    run(4, as_four, folder=tmp_path, size=4)
    states = run(2, as_four, folder=tmp_path / "b", size=2, resume=tmp_path / "step=1.ckpt")
    assert_close(states[0], plainly_trained(4))
    load_checkpoint(tmp_path / "step=3.ckpt", module := Module())
    assert_close(module.model.state_dict(), states[0])


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=long)])
@on_ranks(2)
def test_mixed_precision_with_a_loss_scaler(wrapper, tmp_path):
    def train(strategy, name):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**10))
        return state_of(fit(strategy, tmp_path / name, plugins=[plugin], callbacks=[MoECallback()]))

    start, expected = cases.Model().state_dict(), plainly_trained(2)
    for name, value in train(ExpertParallelStrategy(2, **WRAPPERS[wrapper]), "a").items():
        moved = (expected[name] - start[name]).float().norm()
        assert (value - expected[name]).float().norm() <= 0.05 * moved, name


def test_the_callback_alone_equals_the_plain_loop(tmp_path):
    trainer = fit("auto", tmp_path, callbacks=[MoECallback(per_layer=True)])
    assert_close(trainer.lightning_module.model.state_dict(), plainly_trained(1))
    assert trainer.callback_metrics["moe/model.blocks.0.layer/experts_per_token"] == 2


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x, batch_idx):
        self.manual_backward(with_aux_loss(self.model(x), self) / cases.ACCUMULATION)
        if batch_idx % cases.ACCUMULATION:
            torch.nn.utils.clip_grad_norm_(self.parameters(), cases.CLIP)
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("kind", [Module, Manual])
@on_ranks(2)
def test_the_callback_under_lightnings_ddp(kind, tmp_path):
    trainer = fit("ddp", tmp_path, kind(), callbacks=[MoECallback()])
    assert_close(state_of(trainer), plainly_trained(2))


class Parallelizing(Module):
    def __init__(self, wrap=lambda model: model):
        super().__init__()
        self.wrap = wrap

    def configure_model(self):
        self.wrap(parallelize(self.model, mesh_of(ep=2)))


@on_ranks(2)
def test_a_module_may_parallelize_itself_under_a_strategy_that_suits(tmp_path):
    for number, strategy in enumerate((ExpertParallelStrategy(2), ModelParallelStrategy(2, 1))):
        trainer = fit(
            strategy, tmp_path / str(number), Parallelizing(fsdp), callbacks=[MoECallback()]
        )
        assert_close(state_of(trainer), plainly_trained(2))
    for strategy in ("ddp", ModelParallelStrategy(2, 1)):
        with pytest.raises(ValueError, match=r"integrations\.lightning\.ExpertParallelStrategy"):
            fit(strategy, tmp_path / "refused", Parallelizing())
    with pytest.raises(ValueError, match="expert_parallel_size=3 must divide the 2 ranks"):
        fit(ExpertParallelStrategy(3), tmp_path)
    with pytest.raises(ValueError, match="needs automatic_optimization"):
        fit(ExpertParallelStrategy(2), tmp_path, Manual())
    with pytest.raises(TypeError, match="go in ddp_options"):
        ExpertParallelStrategy(2, static_graph=True)


@on_ranks(2)
def test_the_example_learns(tmp_path):
    cases.as_under_torchrun()
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "in_lightning.py"))["main"]
    assert main([str(tmp_path), "--steps", "100"]) < 0.3  # The best constant has 0.36.
