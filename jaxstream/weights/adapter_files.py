"""The tensors of an adapter's folder: those that PEFT saved, and those that a trainer saved beside them."""

import re
import shlex
from pathlib import Path

from jaxstream.errors import UserError
from jaxstream.weights.tensors import LazyTensor, no_safetensors, open_safetensors

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

_OLD_HEADS = {"response_head": "informative_head", "related_head": "relevance_head"}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler|.*_fsdp")
_AS_SAFETENSORS = (
    "import sys, torch, safetensors.torch as s; weights = torch.load(sys.argv[1], 'cpu', weights_only=True); "
    "s.save_file({name: x.contiguous().clone() for name, x in weights.items()}, sys.argv[2])"
)


def open_tensors(folder: Path, *, beside: bool) -> tuple[dict[str, LazyTensor], list[Path]]:
    """By module names, with today's names for the heads, and the files that they come from."""
    if not (folder / WEIGHTS).exists():
        raise no_safetensors(folder, WEIGHTS)
    paths = [folder / WEIGHTS, *(_files_beside(folder) if beside else ())]
    files: dict[str, LazyTensor] = {}
    for path in paths:
        for key, tensor in open_safetensors(path).items():
            module, dot, rest = key.removeprefix(PREFIX).partition(".")
            name = _OLD_HEADS.get(module, module) + dot + rest
            if name in files:
                raise UserError(f"{path}: the adapter has {name} twice, once as {key}")
            files[name] = tensor
    return files, paths


def _files_beside(folder: Path) -> list[Path]:
    """LLaVA's trainer, for one, saves the projector that it trained in non_lora_trainables.bin."""
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    paths = [path for path in paths if not _TRAINER_STATE.match(path.name)]
    for path in paths:
        if path.suffix in _PICKLES and not (safe := path.with_suffix(".safetensors")).exists():
            command = f'python -c "{_AS_SAFETENSORS}" {shlex.join([str(path), str(safe)])}'
            raise UserError(
                f"{path} is a pickle, which can run code and is never read. If it holds no weights of this adapter, "
                f"move it out of the folder. If it does, and you trust it, save them as safetensors:\n  {command}"
            )
    return [path for path in paths if path.suffix == ".safetensors" and path.name != WEIGHTS]
