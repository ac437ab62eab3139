"""Training, evaluating and sampling. Every rank runs every forward."""

import argparse
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from moe_torch import Muon, distributed, record_routing, replay_routing, update_bias, with_aux_loss
from moe_torch.cli.options import naming
from moe_torch.cli.train.corpus import Corpus
from moe_torch.cli.train.model import LanguageModel
from moe_torch.cli.train.ranks import Ranks
from moe_torch.layers.common.init import local_part

_WARM_UP_STEPS = 30
_HELD_OUT_WINDOWS, _WINDOWS_AT_ONCE = 512, 64
_SHAPING_FLAGS = "--layers, --hidden, --experts, --width, --shared-width, --skew and --balance"
_SETTINGS = r"\b(top_k|policy|score|activation)="  # Those of a checkpoint that a flag sets.


class Trainer:
    def __init__(
        self, args: argparse.Namespace, corpus: Corpus, ranks: Ranks, device: torch.device
    ) -> None:
        self.args, self.corpus, self.ranks, self.device = args, corpus, ranks, device
        torch.manual_seed(args.seed)
        self.model = LanguageModel(args).to(device)
        self._wrapped = ranks.spread(self.model)
        self._optimizers = _optimizers(self.model, args)
        self.steps_done = self._resume() if args.resume else 0
        self._last_saved: int | None = None
        if self.steps_done >= args.steps:
            raise ValueError(
                f"--resume {args.resume} has done {self.steps_done} steps; ask for more --steps"
            )
        self._balancer = None
        if args.rebalance_every:
            self._balancer = distributed.LoadBalancer(self.model, self._optimizers)
        self.experts_moved = 0

    def step(self) -> Tensor:
        """One optimizer step, which depends only on the weights, the seed and its number."""
        args, number = self.args, self.steps_done
        torch.manual_seed(hash((args.seed, number, self.ranks.rank)))
        windows = self.corpus.batch(args.batch, args.seed, number, self.ranks.rank)
        with ExitStack() as scope:
            if args.replay:
                with record_routing(self.model) as record, torch.no_grad():
                    self.losses(windows)
                scope.enter_context(replay_routing(self.model, record))
            loss = self.losses(windows, self._wrapped).mean()
            with_aux_loss(loss, self.model).backward()
        norm = distributed.clip_grad_norm_(self.model.parameters(), 1.0)
        self._require_finite(f"the loss or its gradient at step {number + 1}", [loss, norm])
        rate = min((number + 1) / _WARM_UP_STEPS, 1 - 0.95 * number / args.steps)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = args.lr * rate
            optimizer.step()
            optimizer.zero_grad()
        if args.balance == "bias":
            update_bias(self.model)
        self.steps_done += 1
        if self._balancer and self.steps_done % args.rebalance_every == 0:
            self.experts_moved += sum(layer.moved for layer in self._balancer.step().values())
        return loss.detach()

    def save(self) -> None:
        """Save, unless the last step has ruined the model, which its own loss cannot show."""
        args, step = self.args, self.steps_done
        moments = (
            t for each in self._optimizers for state in each.state.values() for t in state.values()
        )
        tensors = [*self.model.state_dict().values(), *moments]
        self._require_finite(f"a weight or its optimizer state after step {step}", tensors)
        with torch.no_grad():
            self.model.eval()
            losses = self.losses(self.corpus.held_out(args.batch))
            self.model.train()
        self._require_finite(f"the held-out loss after step {step}", [losses.sum()])
        with naming("--save", args.save):
            distributed.save_checkpoint(
                args.save, self.model, self._optimizers, extra={"step": step}
            )
        self._last_saved = step

    def losses(self, windows: Tensor, model: nn.Module | None = None) -> Tensor:
        """The loss of every byte after the first."""
        windows = windows.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.autocast):
            logits = (model or self.model)(windows[:, :-1])
        targets = windows[:, 1:].flatten()
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")

    @torch.no_grad()
    def held_out_loss(self) -> float:
        self.model.eval()
        windows = self.corpus.held_out(_HELD_OUT_WINDOWS)
        total = torch.zeros((), device=self.device)
        for batch in windows.split(_WINDOWS_AT_ONCE * self.ranks.size):
            total += self.losses(batch[self.ranks.rank :: self.ranks.size]).sum()
        self.model.train()
        self._require_finite(f"the held-out loss after step {self.steps_done}", [total])
        return float(self.ranks.sum(total)) / math.prod(windows[:, 1:].shape)

    @torch.no_grad()
    def sample(self, length: int = 240) -> str:
        """Go on from the start of the held-out text."""
        self.model.eval()
        torch.manual_seed(self.args.seed)
        text = self.corpus.held_out(1)[:, :8].to(self.device)
        for _ in range(length):
            logits = self.model(text[:, -self.args.context :])[:, -1]
            chances = (logits / 0.6).softmax(-1)
            self._require_finite(f"the model's output after step {self.steps_done}", [chances])
            text = torch.cat([text, chances.multinomial(1)], 1)
        self.model.train()
        decoded = bytes(text[0].tolist()).decode(errors="replace")
        return "".join(c if c.isprintable() or c == "\n" else "?" for c in decoded)

    def _resume(self) -> int:
        """Load the checkpoint, and return its step."""
        path = self.args.resume
        with naming("--resume", path), warnings.catch_warnings(record=True) as caught:
            try:
                extra = distributed.load_checkpoint(path, self.model, self._optimizers)
            except ValueError as error:
                if "but the checkpoint's is" in str(error):
                    raise ValueError(
                        "it was trained with another --optimizer; repeat that"
                    ) from error
                if "another model" not in str(error):
                    raise
                raise ValueError(f"{error}; repeat the saved run's {_SHAPING_FLAGS}") from error
        for warning in caught:
            text = re.sub(_SETTINGS, r"--\1 ", str(warning.message)).replace("--top_k", "--top-k")
            warnings.warn(f"--resume {path}: {text}", stacklevel=1)
        return int(extra.get("step", 0))

    def _require_finite(self, what: str, tensors: Iterable[Tensor]) -> None:
        """Stop every rank, if any finds a NaN or an infinity."""
        finite = torch.stack([local_part(t)[0].isfinite().all().to(self.device) for t in tensors])
        if self.ranks.sum((~finite).sum()):
            message = f"training has diverged: {what} is not finite; lower --lr"
            if self._last_saved is not None:
                message += f". --save {self.args.save} holds step {self._last_saved}"
            elif self.args.save:
                message += f". --save {self.args.save} is unchanged"
            raise FloatingPointError(message)


def _optimizers(model: LanguageModel, args: argparse.Namespace) -> list[torch.optim.Optimizer]:
    groups = distributed.parameter_groups(model)
    adamw = partial(torch.optim.AdamW, lr=args.lr, betas=(0.9, 0.98), fused=True)
    if args.optimizer == "adamw":
        return [adamw(groups)]
    matrices = [p for n, p in model.blocks.named_parameters() if p.dim() > 1 and ".gate." not in n]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    # This adjustment lets both share a learning rate.
    muon = Muon(matrices, args.lr, 0.01, adjust_lr_fn="match_rms_adamw", model=model)
    return [adamw(rest), muon]
