"""Writing a folder's config, with its scheme and with what only our loader restores."""

from pathlib import Path
from typing import Any

from moe_torch.hf import private_api
from moe_torch.hf.blocks import settings
from moe_torch.hf.blocks.block import converted_blocks
from moe_torch.hf.folders import files
from moe_torch.hf.folders.schemes import Description
from moe_torch.hf.folders.skeleton import Skeleton
from moe_torch.layers.experts.lora import LowRankAdapter


def write_config(folder: Path, model: Any, skeleton: Skeleton, description: Description) -> None:
    private_api.save_code(model, folder, skeleton.config)
    skeleton.config.save_pretrained(folder)
    content = files.read_json(folder / files.CONFIG)
    content.pop(files.SECTION, None)
    if description.in_config is not None:
        content["quantization_config"] = description.in_config
    routers, roundings = list(skeleton.settings.values()), settings.roundings(model)
    adapters = [block._stacked.adapter for block in converted_blocks(model).values()]
    sizes = [each.sizes if isinstance(each, LowRankAdapter) else {} for each in adapters]
    if any(routers) or any(sizes) or roundings:
        content[files.SECTION] = {
            "version": files.SECTION_VERSION,
            "routers": routers,
            "lora_alpha": [{side: size.alpha for side, size in each.items()} for each in sizes],
            "roundings": roundings,
        }
    for name, each in {files.CONFIG: content, **description.files}.items():
        files.write_json(folder / name, each)
