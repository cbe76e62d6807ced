"""Convert weights from and to Hugging Face's formats."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from jaxstream import cli, console
from jaxstream.config import AdapterNames, Target
from jaxstream.errors import UserError, option, suggestion
from jaxstream.files import local_path


def convert(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    to: Target = "jaxstream",
    adapter: str | os.PathLike[str] | None = None,
    tower: str | os.PathLike[str] | None = None,
    checkpoint: str | int = "last",
    dtype: str | None = None,
    names: AdapterNames | None = None,
    overwrite: bool = False,
    upload: str | None = None,
    public: bool = False,
) -> Path:
    """Converts as the command does, and returns the new folder."""
    from jaxstream.weights import destination, export, hub, load

    folder = local_path(os.fspath(dest))
    if to not in get_args(Target):
        raise UserError(f"{option('to', to)}: {suggestion(to, get_args(Target))}")
    if names and to != "peft":
        raise UserError(f"{option('names')} goes with {option('to', 'peft')}")
    if public and not upload:
        raise UserError(f"{option('public')} goes with {option('upload')}")
    if upload and to == "jaxstream":
        exports = f"{option('to', 'hf')} or {option('to', 'peft')}"
        raise UserError(f"{option('upload')} goes with {exports}, which jaxstream also opens by hub id")
    destination.check_free(folder, overwrite, [source, adapter, tower])
    if upload:
        hub.check_upload(upload, public=public, overwrite=overwrite)
    with destination.held(folder) as lease:
        model = load.open_model(source, str(checkpoint), tower=tower, adapter=adapter)
        needed = [model.origin.base, model.origin.tower, model.base_folder, *model.additions]

        def check() -> None:
            lease.check()
            destination.check_free(folder, overwrite, needed)

        check()
        load.bind_calibration(folder)
        if names:
            model = replace(model, origin=model.origin.replace(names=names))
        export.write(model.cast(dtype) if dtype else model, to, folder, upload or folder.resolve().name, check)
        console.say(f"Wrote {folder}")
        if upload:
            if to == "peft" and not hub.is_hub_id(base := model.origin.base):
                console.say(f"The adapter names a local base, {base}; its users must supply their own copy")
            address = hub.upload(folder, destination.Manifest.read(folder).files, upload, public=public)
            console.say(f"Uploaded to {address}")
    return folder


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxstream convert", description=__doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a base or adapter by hub id or folder, a run, or a converted folder")
    add("dest", metavar="DEST", help="the folder to write")
    add(
        "--to",
        choices=get_args(Target),
        default="jaxstream",
        help="a self-contained Orbax folder (the default), merged safetensors, or an adapter",
    )
    add("--adapter", metavar="ID_OR_DIR", help="a PEFT adapter or a run to put on SOURCE")
    add("--tower", metavar="ID_OR_DIR", help="a SigLIP model, if SOURCE is a Qwen2, Qwen3 or Llama model")
    add("--checkpoint", default="last", metavar="last|best|N", help="which checkpoint of a run (default: last)")
    add(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="cast every weight (default: keep each, unless an hf export needs one dtype)",
    )
    add("--names", choices=get_args(AdapterNames), help="an adapter's module names (default: those it came with)")
    add("--overwrite", action="store_true", help="replace the files of an earlier conversion, in DEST or on the hub")
    add("--upload", metavar="OWNER/NAME", help="also upload the result to a private hub repository")
    add("--public", action="store_true", help="let that repository be public")
    options = vars(parser.parse_args(argv))
    os.environ["JAX_PLATFORMS"] = "cpu"  # This leaves the accelerators to whatever is training on them.

    def command() -> None:
        convert(**options)

    cli.run(command)


if __name__ == "__main__":
    main()
