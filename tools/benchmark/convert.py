"""Converts a random 7B checkpoint in the lmms-lab layout, beside a plain copy of its files.

python -m tools.benchmark.convert [--layers N] [--dir DIR]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes

from jaxstream.demo.random_model import SHAPES, learn_tokenizer, random_tensors
from jaxstream.files import write_json
from jaxstream.model.backbones.llava_onevision import LMMS
from jaxstream.weights.tensors import to_files, write_folder

FULL = SHAPES["7b"]

# getrusage would not do: a child's peak there starts from its parent's.
_CONVERT = """
import atexit, pathlib, sys
from jaxstream.convert import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main(sys.argv[1:])
"""


def write_base(folder: Path, layers: int) -> None:
    spec = FULL.model_copy(update={"decoder": FULL.decoder.model_copy(update={"num_layers": layers})})
    folder.mkdir()
    write_folder(folder, to_files(random_tensors(spec, ml_dtypes.bfloat16), LMMS))
    learn_tokenizer([], 300).save(folder)
    llava = {"model_type": "llava", "mm_vision_tower": "google/siglip-so400m-patch14-384"}
    write_json(folder / "config.json", spec.decoder.to_config() | llava)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def timed(source: Path, *command: object) -> tuple[float, str]:
    """Seconds from a `source` that is not in the page cache to a result that is on disk, and the output."""
    os.sync()
    for path in files_in(source):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    os.sync()
    return time.perf_counter() - start, output


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=FULL.decoder.num_layers, help="of the decoder")
    parser.add_argument("--dir", type=Path, help="a folder on a disk with room for the model twice")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        base, copy, converted = (Path(scratch, name) for name in ("base", "copy", "converted"))
        write_base(base, options.layers)
        size = sum(path.stat().st_size for path in files_in(base))
        copying, _ = timed(base, "cp", "-r", "--reflink=never", base, copy)
        shutil.rmtree(copy)
        rows = [f"| copy | {copying:.1f} | 1.00 | |"]
        for name, source, dest, to in (("import", base, converted, "jaxstream"), ("export", converted, copy, "hf")):
            seconds, peak = timed(source, sys.executable, "-c", _CONVERT, source, dest, "--to", to)
            rows.append(f"| {name} | {seconds:.1f} | {seconds / copying:.2f} | {int(peak) * 1024 / 1e9:.2f} |")
            shutil.rmtree(source)
    print(f"{options.layers} layers, {size / 1e9:.1f} GB in bf16\n")
    print("| | seconds | × copy | peak memory, GB |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
