"""The folder that a model was loaded from, which holds what the model itself does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from moe_torch.hf.folders.files import CONFIG, SCHEME_FILES, TOKENIZER_FILES, Files, copy_files

_ATTRIBUTE = "_moe_torch_source"


class Snapshot(NamedTuple):
    """A folder, with the size and the time of each of its files when it was read or written."""

    folder: Path
    stamps: dict[Path, tuple[int, int]]
    variant: str | None = None
    key_mapping: Any = None
    counts: Mapping[str, int] = {}  # Its number of experts, in each layer that was since pruned.

    @classmethod
    def of(cls, files: Files, variant: str | None = None, key_mapping: Any = None) -> "Snapshot":
        small = (files.folder / name for name in (CONFIG, *SCHEME_FILES))
        paths = [*files.paths, *filter(Path.exists, small)]
        stamps = {path.absolute(): _stamp(path) for path in paths}
        return cls(files.folder.absolute(), stamps, variant, key_mapping)

    @property
    def is_intact(self) -> bool:
        return all(path.exists() and _stamp(path) == stamp for path, stamp in self.stamps.items())


@dataclass
class Source:
    """What an export takes from the folder that ``from_pretrained`` read.

    Attributes:
        snapshots: That folder, and then each export, which holds the same and can stand in for it.
        carried: The name of one tensor that the model does not use, if there is any.
        is_quantized: Whether the folder has a scheme of its own.
        quantizes_others: Whether that covers weights which the model holds expanded.
        vocabulary: The rows of its embedding.
        whole_config: Its config, if the model is only the text part of what that describes.
        options: The keywords that changed the model, with which an adapter loads its base again.
    """

    snapshots: list[Snapshot]
    carried: str | None
    is_quantized: bool
    quantizes_others: bool
    vocabulary: int
    whole_config: Any = None
    options: dict[str, Any] = field(default_factory=dict)

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def intact(self) -> Snapshot | None:
        """The first folder that is as it was."""
        return next((snapshot for snapshot in self.snapshots if snapshot.is_intact), None)

    def find(self) -> Snapshot | None:
        """The same, but with none it raises if tensors would be lost."""
        found = self.intact()
        if found is None and self.carried is not None:
            raise ValueError(
                f"{self.snapshots[0].folder} is gone or has changed, and an export copies from it "
                f"what the model does not use, such as {self.carried}. Put it back, load it again, "
                "and give that model this one's state_dict(); or save with "
                "moe_torch.distributed.save_checkpoint"
            )
        return found

    def note_pruned(self, counts: Mapping[str, int]) -> None:
        """Given how many experts some layers had, by the experts' name."""
        self.snapshots = [s._replace(counts={**counts, **s.counts}) for s in self.snapshots]

    def note_export(self, folder: Path) -> None:
        first, *exports = self.snapshots
        self.snapshots = [first, Snapshot.of(Files(folder)), *(s for s in exports if s.is_intact)]

    def copy_tokenizer(self, staged: Path, path: Path, vocabulary: int) -> None:
        """Give an export the tokenizer, unless ``path`` has its own or this one no longer fits."""
        if vocabulary != self.vocabulary or any(path.glob("tokenizer*")):
            return
        if (snapshot := self.intact()) is not None:
            copy_files(snapshot.folder, TOKENIZER_FILES, staged, path)


def source_of(model: nn.Module) -> Source | None:
    """The source of a model, or of the one inside a wrapper such as PEFT's."""
    return next((vars(m)[_ATTRIBUTE] for m in model.modules() if _ATTRIBUTE in vars(m)), None)


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
