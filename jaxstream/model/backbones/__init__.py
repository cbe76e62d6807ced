"""One file for each model family. A file here that subclasses `ModelSpec` needs no other registration."""

import functools
import importlib
import pkgutil
from inspect import isabstract
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from jaxstream.errors import UserError
from jaxstream.model.spec import HubConfig, ModelSpec

_FIRST_FAMILY = "llava_onevision"
"""A stored model that names no family is of this one."""

_CAUSES = {
    "qwen3_5": "most layers of Qwen3.5 are recurrent, and cannot forget old frames",
    "moe": "mixtures of experts are not implemented",
}


@functools.cache
def _import_files() -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)


def backbones() -> dict[str, type[ModelSpec]]:
    _import_files()
    found = ModelSpec.__subclasses__()
    for backbone in found:  # One family may extend another, so the list grows as it is read.
        found += backbone.__subclasses__()
    return {backbone.model_fields["family"].default: backbone for backbone in found if not isabstract(backbone)}


def backbone_for(config: HubConfig, origin: object, *, strict: bool = True) -> type[ModelSpec]:
    """Finds the backbone that opens a config.json, or lists the supported ones."""
    model_type = config.get("model_type")
    if not model_type and not strict:  # A run of format 1 may have started from such a base.
        return backbones()[_FIRST_FAMILY]
    for backbone in backbones().values():
        if str(model_type) in backbone.model_types:
            return backbone
    raise unsupported(model_type, origin)


def unsupported(model_type: object, origin: object) -> UserError:
    supported = dict.fromkeys(name for backbone in backbones().values() for name in backbone.model_types.values())
    cause = next((f", because {cause}" for sign, cause in _CAUSES.items() if sign in str(model_type)), "")
    return UserError(
        f"{origin}: model_type = {model_type!r} is not supported{cause}. The supported bases: {'; '.join(supported)}"
    )


def _of_its_family(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    family = value.get("family", _FIRST_FAMILY)
    if family not in list(backbones()):
        raise ValueError(f"this jaxstream has no backbone called {family}; upgrade it")
    return backbones()[family].model_validate(value)


StoredSpec = Annotated[SerializeAsAny[ModelSpec], BeforeValidator(_of_its_family)]
"""A spec as a field of a stored file, which is read back as its own backbone."""
