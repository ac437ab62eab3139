"""Expert parallelism in Lightning, with each rank holding half of the experts.

python examples/in_lightning.py checkpoints
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from moe_torch import MoEBlock, SparseMLP
from moe_torch.integrations.lightning import ExpertParallelStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(MoEBlock(SparseMLP(8, 16, 32)), nn.Linear(16, 16))

    def training_step(self, x):
        self.log("loss", loss := (self.model(x) - x.abs()).square().mean(), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.03)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        devices=2,
        strategy=ExpertParallelStrategy(2),
        max_steps=args.steps,
        gradient_clip_val=1.0,
        default_root_dir=args.folder,
    )
    trainer.fit(Regression(), DataLoader(torch.randn(2**14, 16), 128))
    return float(trainer.callback_metrics["loss"])


if __name__ == "__main__":
    main()
