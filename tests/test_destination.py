"""A conversion replaces only what a conversion wrote, and has its folder to itself. Needs no torch."""

# ruff: noqa: F811
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from jaxstream.config import ModelSettings
from jaxstream.convert import convert
from jaxstream.errors import UserError
from jaxstream.files import write_json, write_text
from jaxstream.weights import destination, export
from jaxstream.weights.load import open_model, with_new_parts
from tests.small_runs import lease_elsewhere
from tests.test_convert import api, base, bits, out  # noqa: F401

KINDS = ("jaxstream", "hf", "peft")
OWN = {
    "notes.txt": "mine",
    "calibration.json": json.dumps({"format": 1, "usage": {}}),
    "scores/a.json": "[]",
    "weights/mine.txt": "mine",
    "original/mine.txt": "mine",
    "mine.safetensors": "mine",
}


@pytest.fixture
def model(base, tmp_path):
    """A converted folder that every format can hold."""
    write_json(base / "preprocessor_config.json", {"size": 32})
    start = open_model(base)
    source = with_new_parts(start, ModelSettings(), seed=0)
    origin = source.origin.with_changed(*source.tensors.keys() - start.tensors.keys())
    export.write(dataclasses.replace(source, origin=origin), "jaxstream", tmp_path / "model", "model")
    return tmp_path / "model"


def names_in(folder):
    """Orbax draws the names of its own files, so only their number is given."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return {name for name in names if "/part-" not in name}, len(list(folder.glob("weights/part-*")))


def without_manifest(folder):
    """Leaves the files of a conversion by version 0.1.0."""
    kind = json.loads((folder / "jaxstream.json").read_text())["kind"]
    later = [
        destination.Manifest.FILE,
        "jaxstream-checksums.json",
        "training-videos.json",
        "chat_template.jinja",
        "generation_config.json",
    ]
    later += ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"] * (kind == "peft")
    for name in later:
        (folder / name).unlink(missing_ok=True)
    for path in folder.glob("score.*"):
        path.unlink()


@pytest.mark.parametrize("listed", [True, False], ids=["manifest", "inferred"])
@pytest.mark.parametrize(("first", "second"), list(zip(KINDS, KINDS[1:] + KINDS[:1], strict=True)))
def test_overwriting_replaces_the_conversion_and_nothing_else(model, out, tmp_path, first, second, listed):
    convert(model, out, to=first)
    if not listed:
        without_manifest(out)
    for name, text in OWN.items():
        write_text(out / name, text)
    (out / "link").symlink_to(model)
    convert(model, out, to=second, overwrite=True)
    assert {name: (out / name).read_text() for name in OWN} == OWN and (out / "link").readlink() == model
    (out / "link").unlink()
    names, parts = names_in(convert(model, tmp_path / "fresh", to=second))
    if not listed:  # its settings may have been edited
        shutil.rmtree(out / "replaced")
    assert names_in(out) == (names | OWN.keys(), parts)
    assert bits(open_model(out).tensors) == bits(open_model(tmp_path / "fresh").tensors)


@pytest.mark.parametrize("listed", [True, False], ids=["manifest", "inferred"])
def test_edited_files_and_those_in_the_way_are_kept(model, out, capsys, listed):
    convert(model, out, to="hf")
    if not listed:
        without_manifest(out)
    mine = {"README.md": (out / "README.md").read_text() + "Mine.\n", "preprocessor_config.json": "{}", "weights": "a"}
    for name, text in mine.items():
        write_text(out / name, text)
    convert(model, out, overwrite=True)
    write_text(out / "README.md", "Mine again.")
    convert(model, out, overwrite=True)
    assert {path.name: path.read_text() for path in (out / "replaced").iterdir() if listed or path.name in mine} == mine
    assert (out / "replaced-2/README.md").read_text() == "Mine again."
    assert f"kept as {out / 'replaced/README.md'}" in capsys.readouterr().err


def test_a_manifest_reaches_nothing_outside_its_folder(base, out):
    convert(base, out)
    outside = base / "tokenizer.json"
    (out / "link").symlink_to(base)
    names = (str(outside), "../base/tokenizer.json", "link/tokenizer.json")
    listed = destination.Manifest.read(out).files | {name: [destination.digest(outside)] for name in names}
    destination.Manifest(files=listed).write(out)
    convert(base, out, overwrite=True)
    assert outside.exists()


def test_the_users_files_are_not_uploaded(base, out, api):
    written = names_in(convert(base, out, to="hf"))[0] - {destination.Manifest.FILE}
    write_text(out / "notes.txt", "private")
    convert(base, out, to="hf", overwrite=True, upload="me/model")
    assert set(api.upload_folder.call_args.kwargs["allow_patterns"]) == written


def meanwhile(action):
    """Runs `action` once, in the middle of the next conversion."""
    write, waiting = export.write_card, [action]

    def interrupted(*arguments):
        if waiting:
            waiting.pop()()
        write(*arguments)

    return mock.patch.object(export, "write_card", interrupted)


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_second_of_two_conversions_is_refused(base, out, overwrite):
    def second():
        with pytest.raises(UserError, match=f"{out} is in use by process {os.getpid()}.*another conversion"):
            convert(base, out, to="hf", overwrite=overwrite)

    with meanwhile(second):
        convert(base, out, overwrite=overwrite)
    assert (out / "weights").exists() and sorted(out.parent.iterdir()) == [base, out]


def test_a_conversion_that_lost_its_lease_writes_nothing(base, out):
    with (
        meanwhile(lambda: lease_elsewhere(out.with_name(".out.partial"))),
        pytest.raises(UserError, match="in use by process 1 on elsewhere"),
    ):
        convert(base, out)
    assert not out.exists()


def test_a_folder_that_appears_meanwhile_is_not_replaced(base, out, tmp_path):
    other = convert(base, tmp_path / "other", to="hf")
    with meanwhile(lambda: shutil.copytree(other, out)), pytest.raises(UserError, match="overwrite=True"):
        convert(base, out)
    assert names_in(out) == names_in(other)


@pytest.mark.parametrize("at", ["hf.write_folder", "destination.shutil.move"])
def test_a_killed_conversion_loses_no_file_and_does_not_block_the_next(base, out, at):
    convert(base, out)
    write_text(out / "notes.txt", "mine")
    code = (
        "import os, sys; from jaxstream.convert import main; from jaxstream.weights import destination, hf; "
        f"{at} = lambda *_, **k: os.kill(os.getpid(), {signal.SIGKILL:d}); main(sys.argv[1:])"
    )
    killed = subprocess.run([sys.executable, "-c", code, base, out, "--to", "hf", "--overwrite"], check=False)
    assert killed.returncode == -signal.SIGKILL and (out / "notes.txt").exists()
    convert(base, out, to="hf", overwrite=True)
    assert (out / "notes.txt").exists() and not (out / "weights").exists()
    assert sorted(out.parent.iterdir()) == [base, out]
    assert bits(open_model(out).tensors) == bits(open_model(base).tensors)
