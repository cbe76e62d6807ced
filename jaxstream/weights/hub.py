"""The Hugging Face hub: from an id to a local folder, and back."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxstream.errors import UserError, option
from jaxstream.files import expanded
from jaxstream.weights import formats

# Only data is fetched, and no code. `_SUBFOLDERS` keeps out such things as ONNX copies.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt"]
_SUBFOLDERS = ["*/*"]
# The two pickles in which trainers save a projector are never read. An adapter without them would seem whole.
_WEIGHTS = ["*.safetensors", "non_lora_trainables.bin", "mm_projector.bin"]
_STALE = ["*.safetensors", "*.safetensors.index.json", "added_tokens.json", *formats.PROMPT_FILES]
_STALE += [formats.CONFIG, formats.ADAPTER_CONFIG, formats.CALIBRATION, formats.TRAINING_VIDEOS]


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


def is_hub_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None and not Path(source).exists()


def lasting_name(source: str | Path) -> str:
    """Keeps a hub id as it is, and names a folder as it is found from any working directory."""
    path = expanded(source)
    return str(path.resolve() if path.is_dir() else source)


@contextmanager
def _reported(failure: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client lets its transport library's own errors through.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{failure()}: {cause}") from None


def _near_miss(path: Path) -> str:
    nearest = difflib.get_close_matches(path.name, [folder.name for folder in path.parent.glob("*/")], n=1)
    return f" (did you mean {path.parent / nearest[0]}?)" if nearest else ""


def local_folder(source: str | Path, *, weights: bool = True) -> Path:
    """Gives the folder itself, or the hub's files in its client's cache."""
    path = expanded(source)
    if path.is_dir():
        return path
    if path.exists():
        raise UserError(f"{source} is a file; name the folder that holds the model")
    if not is_hub_id(str(source)):
        raise UserError(f"{source} is neither a folder{_near_miss(path)} nor a hub id")
    from huggingface_hub import snapshot_download

    with _reported(lambda: f"{source} is not a folder{_near_miss(path)}, and the hub did not serve it"):
        found = snapshot_download(
            str(source),
            allow_patterns=_SMALL_FILES + _WEIGHTS if weights else _SMALL_FILES,
            ignore_patterns=_SUBFOLDERS,
            tqdm_class=None if weights else _NoBar,
        )
    return Path(found)


def check_upload(repository: str, *, public: bool, overwrite: bool) -> None:
    """Refuses, before any work is done, an upload that would publish or replace something unasked."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise UserError(f"{option('upload', repository)}: name a hub repository as OWNER/NAME")
    from huggingface_hub import HfApi

    with _reported(lambda: f"the hub could not be asked about {repository}"):
        api = HfApi()
        api.whoami()
        found = api.model_info(repository) if api.repo_exists(repository) else None
    # The hub ignores `private` for a repository that exists.
    if found and not found.private and not public:
        raise UserError(f"{repository} exists and is public; add {option('public', True)} to upload to it")
    if found and not overwrite and any(file.rfilename != ".gitattributes" for file in found.siblings or ()):
        raise UserError(f"{repository} already holds files; add {option('overwrite', True)} to replace them")


def upload(folder: Path, names: Iterable[str], repository: str, *, public: bool) -> str:
    """Uploads the named files, and so none of the user's own. Returns the repository's address."""
    from huggingface_hub import HfApi

    with _reported(lambda: f"{folder} is whole, but could not be uploaded to {repository}"):
        api = HfApi()
        address = api.create_repo(repository, private=not public, exist_ok=True)
        # Weights and configs of an earlier upload would be read together with the new ones.
        api.upload_folder(repo_id=repository, folder_path=folder, allow_patterns=list(names), delete_patterns=_STALE)
    return str(address)
