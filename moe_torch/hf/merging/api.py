"""``merge_adapter``: from a base's folder and an adapter's to a folder for serving."""

import math
import os
from itertools import chain
from pathlib import Path
from typing import Any

from moe_core import checks
from moe_torch.formats.packed import FORMATS
from moe_torch.hf.blocks import settings
from moe_torch.hf.folders import files, publishing
from moe_torch.hf.folders.configs import write_config
from moe_torch.hf.folders.shards import Shards, name_shards
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.hf.folders.writing import Writer
from moe_torch.hf.merging.experts import Experts
from moe_torch.hf.merging.inputs import Inputs
from moe_torch.hf.merging.others import Others
from moe_torch.layers.experts.quantize import pack_experts


def merge_adapter(
    base: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None,
    path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    allow_stock_mismatch: bool = False,
    allow_other_base: bool = False,
    max_shard_size: int | str = "400MB",
    **kwargs: Any,
) -> None:
    """Write a base with its LoRA adapter merged to a new folder, without building the model.

    Tensors that the adapter does not touch keep their bytes. The folder gets the adapter's
    tokenizer, or else the base's. A failure leaves no model in it. Call this on one process.

    Each update is added in fp64 and rounded once. It takes LoRA on any module, rsLoRA, rank and
    alpha patterns, ``modules_to_save``, a larger vocabulary, and all else that was saved beside the
    adapter. Tied embeddings that now differ are untied. DoRA, ``lora_bias``,
    ``trainable_token_indices`` and PiSSA are refused: load those with ``from_pretrained``, and call
    ``merge_and_unload``.

    An adapter that we saved holds a few values of its base, so it also refuses to be merged twice.
    Another library's is compared with the base that it names if that is on this machine, and
    otherwise by its shapes and its name on the Hub. One that trained for a format takes only that
    one. A quantised base is packed again only from 8 bits to 4, as a second rounding would lose the
    update.

    Memory holds a shard and a few copies of one expert. A stack that transformers transposes as it
    loads, as Qwen3-VL-MoE's, is held whole.

    Args:
        base: A folder, or a model's name on the Hub. A quantised one keeps its scheme if an adapter
            leaves its experts alone, and is otherwise expanded.
        adapter: The same for any LoRA adapter in PEFT's format, or one for chosen experts. None
            only quantises or expands.
        path: A new or empty folder.
        quantize: Pack the experts in a format of ``quantize_experts``. Without it, experts that
            were trained for a format are rounded to it, and stored in the base's dtype.
        allow_stock_mismatch: Write a folder that stock transformers cannot read or would run
            differently, for another engine or for ``from_pretrained``.
        allow_other_base: Merge although the adapter was made for other weights of these shapes.
        max_shard_size: A shard is held in memory while it is written.
        **kwargs: For the base, as in ``from_pretrained``, such as ``revision`` and ``auto_class``.
            ``dtype`` is that of the tensors that change, and by default the base's.

    Raises:
        ValueError: The adapter is of a kind that is not merged, such as DoRA, or is for another
            base; or ``quantize`` would lose what it learned. The message names the cause.

    Example::

        merge_adapter("Qwen/Qwen3-30B-A3B", "adapter", "served", quantize="int4")
    """
    from transformers.utils import logging
    from transformers.utils.hub import convert_file_size_to_int

    checks.check_option("quantize", quantize, (None, *FORMATS))
    checks.check_option("allow_stock_mismatch", allow_stock_mismatch, (True, False))
    checks.check_option("allow_other_base", allow_other_base, (True, False))
    most_bytes = convert_file_size_to_int(max_shard_size)
    publishing.repair(path := Path(path))
    publishing.check_is_new(path)
    inputs = Inputs(base, adapter, kwargs)
    opened, model = inputs.opened, inputs.opened.skeleton
    is_given = (kwargs.get("dtype") or kwargs.get("torch_dtype")) not in (None, "auto")
    dtype = opened.dtype if is_given else None
    others, experts = Others(inputs, dtype), Experts(inputs, quantize, dtype)
    if not allow_other_base:
        inputs.check_base()
    if quantize is not None and not experts.keeps_scheme:
        pack_experts(model, quantize)
    skeleton = Skeleton(model, inputs.source)
    writer = Writer(model, skeleton, original_format=True)
    if not allow_stock_mismatch:
        settings.check_stock_routing(skeleton.settings)
        if (obstacle := writer.stock_obstacle()) is not None:
            raise ValueError(
                f"stock transformers would not load these experts: {obstacle}. For vLLM or "
                "hf.from_pretrained, pass allow_stock_mismatch=True; or leave quantize out"
            )

    total = sum(math.prod(entry.shape) for entry in opened.reader.files.entries.values())
    progress = {"desc": "Merging", "total": total, "unit": "weight", "unit_scale": True}
    with publishing.staging(path) as folder, logging.tqdm(**progress) as bar:
        publishing.check_is_new(path)  # Another process may have held the lock.
        shards = Shards(folder, 0, most_bytes)
        steps = others.write(shards, skeleton, experts.keeps_scheme), experts.write(shards, writer)
        for count in chain(*steps):
            bar.update(count)
            total -= count
        shards.flush()
        name_shards(folder, shards.written)
        description = writer.description(shards.dense)
        if experts.keeps_scheme:
            expanded = opened.reader.quantized_modules() if others.changes_quantized else []
            description = opened.description.without(expanded)
        write_config(folder, model, skeleton, description)
        _copy_small_files(inputs, folder)
        publishing.publish(folder, ())
        bar.update(total)  # This is what the folder leaves out, such as scales for activations.


def _copy_small_files(inputs: Inputs, folder: Path) -> None:
    """A trainer saves its tokenizer with the adapter, and may have changed its template."""
    base, model = inputs.opened.reader.files.folder, inputs.opened.skeleton
    patterns = ["*processor_config.json", *["generation_config.json"] * model.can_generate()]
    if inputs.folder is not None and any(inputs.folder.glob("tokenizer*")):
        files.copy_files(inputs.folder, (*files.TOKENIZER_FILES, *patterns), folder, folder)
    elif len(model.get_input_embeddings().weight) == inputs.source.vocabulary:
        patterns += files.TOKENIZER_FILES
    files.copy_files(base, patterns, folder, folder)
