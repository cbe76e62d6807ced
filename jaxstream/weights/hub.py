"""From a folder or a hub id to a local folder."""

from pathlib import Path

from jaxstream.errors import UserError

# Data alone: no pickles and no code. The second pattern keeps out subfolders, such as ONNX copies.
_DESCRIPTION = ["*.json", "merges.txt"]
_SUBFOLDERS = ["*/*"]


def local_folder(source: str | Path, *, weights: bool = True) -> Path:
    """The folder itself, or the hub's files in its client's cache."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    from huggingface_hub import errors, snapshot_download

    try:
        wanted = _DESCRIPTION + ["*.safetensors"] * weights
        return Path(snapshot_download(str(source), allow_patterns=wanted, ignore_patterns=_SUBFOLDERS))
    except errors.HFValidationError:
        raise UserError(f"{source} is neither a folder nor a hub id") from None
    except Exception as error:  # the client lets its transport library's own errors through
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"{source} is not a folder, and the hub did not serve it: {cause}") from None
