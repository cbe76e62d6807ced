"""Turns parameters into the tensors of Hugging Face files, and back."""

from collections.abc import Collection, Mapping

from jaxstream.errors import UserError, listing
from jaxstream.model.layers import Shape
from jaxstream.model.weight_names import WeightNames, is_stacked
from jaxstream.weights.tensors import LazyTensor


def to_files(tensors: Mapping[str, LazyTensor], layout: WeightNames) -> dict[str, LazyTensor]:
    return {
        file_name: tensor.layer(layer) if is_stacked(name) else tensor
        for name, tensor in tensors.items()
        for layer, file_name in enumerate(layout.file_names(name, tensor.shape))
    }


def from_files(
    files: Mapping[str, LazyTensor],
    shapes: Mapping[str, Shape],
    layout: WeightNames,
    origin: object,
    unused: Collection[str] = (),
) -> dict[str, LazyTensor]:
    """The parameters in `shapes`. Every tensor in `files` must be one of them, or be named in `unused`."""
    wanted = {
        file_name: shape[is_stacked(name) :]
        for name, shape in shapes.items()
        for file_name in layout.file_names(name, shape)
    }
    problems = [f"{name} is unexpected" for name in files if name not in wanted and name not in unused]
    for name, shape in wanted.items():
        if name not in files:
            problems.append(f"{name} is missing")
        elif files[name].shape != shape:
            problems.append(f"{name} has shape {list(files[name].shape)}, and should have {list(shape)}")
        elif files[name].dtype.kind == "i":
            problems.append(f"{name} holds integers")
    for name, shape in shapes.items():
        if len({files[key].dtype for key in layout.file_names(name, shape) if key in files}) > 1:
            problems.append(f"{layout.file_name(name, 0)} has another dtype in other layers")
    if problems:
        shown = problems[:20] + [f"and {len(problems) - 20} more"] * (len(problems) > 20)
        raise UserError(listing(f"{origin}: the tensors do not fit the model:", shown))
    layers = {name: [files[key] for key in layout.file_names(name, shape)] for name, shape in shapes.items()}
    return {name: LazyTensor.stack(found) if is_stacked(name) else found[0] for name, found in layers.items()}
