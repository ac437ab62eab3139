"""What a save deletes and leaves behind, and damage in the files that a load reads."""

import errno
import io
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader

from moe_torch import SparseMLP
from moe_torch import distributed as md
from moe_torch.distributed.checkpoint import checksums, directory, storage
from tests.distributed.models import Setup, assert_same, toy, weights
from tests.distributed.ranks import on_ranks

STORED = Path(__file__).parents[1] / "stored"


def contents(path):
    return {str(p.relative_to(path)): p.is_file() and p.read_bytes() for p in path.rglob("*")}


def test_a_save_keeps_what_the_user_put_in_its_directory(tmp_path):
    run, layer = tmp_path / "run", toy([1.0, 2.0])
    md.save_checkpoint(run, layer)
    md.save_checkpoint(run / "save-1", layer, extra={"step": 1})  # Inside our own folder.
    md.save_checkpoint(run / "save-100", layer, extra={"step": 100})
    shutil.copytree(run / "save-1", run / "save-7")
    (run / "save-8").symlink_to(run / "save-7")
    (run / "save-101").write_text("notes")
    copy = contents(run / "save-7")
    for _ in range(2):
        md.save_checkpoint(run, layer)
    for step in (1, 100):
        assert md.load_checkpoint(run / f"save-{step}", layer) == {"step": step}
    assert sorted(os.listdir(run / "save-1")) == ["checkpoint.json", "save-1"]
    assert contents(run / "save-7") == contents(run / "save-8") == copy
    assert (run / "save-101").read_text() == "notes"
    assert not (run / "save-102").exists()


def test_a_save_replaces_the_folder_of_a_version_1_checkpoint_and_no_other(tmp_path):
    run = shutil.copytree(STORED / "version-1", tmp_path / "run")
    shutil.copytree(run / "save-1", run / "save-2")
    md.save_checkpoint(run, toy([1.0]))
    assert sorted(os.listdir(run)) == ["checkpoint.json", "save-2", "save-3"]


@pytest.mark.parametrize("text", ['{"epoch": 3}', '{"folder": ".."}', "[]", ""])
def test_another_programs_checkpoint_json_is_not_replaced(tmp_path, text):
    (tmp_path / "checkpoint.json").write_text(text)
    with pytest.raises(FileExistsError, match="save to another directory"):
        md.save_checkpoint(tmp_path, toy([1.0]))
    assert contents(tmp_path) == {"checkpoint.json": text.encode()}


def test_under_a_damaged_manifest_the_old_folder_stays_until_the_new_one_is_whole(tmp_path):
    md.save_checkpoint(tmp_path, layer := toy([1.0]))
    (tmp_path / "checkpoint.json").write_text("{")
    before = contents(tmp_path)
    full = mock.patch.object(storage._Saver, "lookup_object", side_effect=OSError("No space"))
    with full, pytest.raises(OSError, match="No space"):
        md.save_checkpoint(tmp_path, layer)
    assert contents(tmp_path) == before
    md.save_checkpoint(tmp_path, layer)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-2"]


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=repr
)
@pytest.mark.parametrize(
    "target",
    [(Path, "touch"), (Path, "write_bytes"), (storage._Saver, "lookup_object"), (Path, "replace")],
    ids=lambda target: target[1],
)
def test_a_failed_save_raises_its_cause_and_leaves_no_trace(tmp_path, target, error):
    md.save_checkpoint(tmp_path, layer := toy([1.0, 2.0]))
    before = contents(tmp_path)
    with mock.patch.object(*target, side_effect=error), pytest.raises(type(error)):
        md.save_checkpoint(tmp_path, layer)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt("Ctrl-C")])
@on_ranks(2)
def test_a_failure_inside_one_ranks_archive_reaches_every_rank_as_itself(tmp_path, error):
    class Failing(io.FileIO):
        def write(self, data):
            if self.tell() > 100 and not hasattr(self, "failed"):
                self.failed = True
                raise error
            return super().write(data)

    md.save_checkpoint(tmp_path, layer := Setup("ep2").parallelize(toy([1.0, 2.0])))
    stream = "torch.distributed.checkpoint.filesystem.FileSystem.create_stream"
    failing = mock.patch(stream, Failing) if dist.get_rank() else nullcontext()
    with failing, pytest.raises(type(error), match=error.args[-1]):
        md.save_checkpoint(tmp_path, layer)
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-1"]


def test_ctrl_c_just_after_publishing_keeps_the_new_checkpoint(tmp_path):
    md.save_checkpoint(tmp_path, layer := toy([1.0]), extra={"step": 1})
    interrupt = mock.patch.object(directory, "_flush", side_effect=[*[None] * 3, KeyboardInterrupt])
    with interrupt, pytest.raises(KeyboardInterrupt):
        md.save_checkpoint(tmp_path, layer, extra={"step": 2})
    assert md.load_checkpoint(tmp_path, layer) == {"step": 2}
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-2"]


def test_what_a_killed_save_left_is_removed_before_the_next_one_writes(tmp_path):
    md.save_checkpoint(tmp_path, layer := toy([1.0]))
    directory.create(tmp_path / "save-2")
    (tmp_path / "save-2" / "__0_0.distcp").write_text("half")
    full = mock.patch.object(Path, "write_bytes", side_effect=OSError("No space"))
    with full, pytest.raises(OSError, match="No space"):
        md.save_checkpoint(tmp_path, layer)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.json", "save-1"]


def damage(file, old, new):
    data = file.read_bytes()
    assert old in data
    assert len(old) == len(new)
    file.write_bytes(data.replace(old, new))


def as_bytes(*values):
    return torch.tensor(values).numpy().tobytes()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("__1_0.distcp", as_bytes(3.0, 4.0), as_bytes(3.0, 5.0)),
        ("__1_0.distcp", b"PK\x05\x06", b"\0\0\0\0"),
        ("state.pt", b"step", b"stop"),
        (".metadata", b"Metadata", b"Metadato"),
    ],
    ids=["weight", "header", "state", "metadata"],
)
@on_ranks(2)
def test_same_size_damage_is_refused_on_every_rank_before_any_change(
    tmp_path, version, name, old, new
):
    if dist.get_rank() == 0:
        shutil.copytree(STORED / f"version-{version}", tmp_path / "run")
        damage(tmp_path / "run" / "save-1" / name, old, new)
    dist.barrier()
    layer = Setup("ep2").parallelize(toy([9.0] * 4))
    before, optimizer = weights(layer), torch.optim.SGD(md.parameter_groups(layer))
    with pytest.raises(ValueError, match=f"damaged: .*{name}"):
        md.load_checkpoint(tmp_path / "run", layer, optimizer)
    assert_same(weights(layer), before, rtol=0, atol=0)
    assert not optimizer.state


def test_every_stored_byte_is_under_a_checksum():
    folder = STORED / "version-2" / "save-1"
    manifest = json.loads((folder.parent / "checkpoint.json").read_text())
    covered = {
        "state.pt": manifest["files"]["state.pt"],
        ".metadata": manifest["files"][".metadata"],
    }
    for place in FileSystemReader(folder).read_metadata().storage_data.values():
        assert str(place.offset) in manifest["crc32"][place.relative_path]
        covered[place.relative_path] = covered.get(place.relative_path, 0) + place.length
    assert covered == manifest["files"]


@on_ranks(2)
def test_a_rank_verifies_only_its_own_experts(tmp_path):
    md.save_checkpoint(tmp_path, layer := Setup("ep2").parallelize(toy([1.0, 2.0, 3.0, 4.0])))
    with mock.patch.object(checksums, "matches", wraps=checksums.matches) as matches:
        md.load_checkpoint(tmp_path, layer)
    read = b"".join(call.args[0] for call in matches.call_args_list)
    found = [as_bytes(1.0, 2.0) in read, as_bytes(3.0, 4.0) in read]
    assert found == [rank == dist.get_rank() for rank in range(2)]


@pytest.mark.parametrize("change", [{"folder": "../elsewhere"}, {"files": {"../../file": 0}}])
def test_a_manifest_names_nothing_outside_its_directory(tmp_path, change):
    layer, manifest = SparseMLP(4, 8, 8), tmp_path / "run" / "checkpoint.json"
    md.save_checkpoint(manifest.parent, layer)
    shutil.copytree(manifest.parent / "save-1", tmp_path / "elsewhere")
    (tmp_path / "file").touch()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match="outside its directory"):
        md.load_checkpoint(manifest.parent, layer)
