"""YAML without its guesses. PyYAML reads `0100` as 64, `1:30` as 90 and `no` as false, and lets a key come twice."""

import re
from typing import Any

import yaml

from jaxstream.errors import UserError

_TAG = "tag:yaml.org,2002:"
_TAGS = {_TAG + name for name in ("map", "seq", "str", "null", "bool", "int", "float", "timestamp", "value")}
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)")
_FLOAT = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$")
_COUNTS = ("max_examples", "max_num_frames", "max_frames")

Keys = tuple[str, ...]


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e-4`, which `parse_yaml` may take for a number and PyYAML does not."""


_Dumper.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def dump_yaml(values: object) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str, origin: object, setting: str = "") -> Any:
    """Reads the settings in `text`, or the value of one `setting`.

    A scalar stays text until its setting's type is known. The entries of an inline list of data sets have no declared
    types, so they hold numbers and booleans.
    """
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return root and _value(root, tuple(setting.split(".")) if setting else ())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        odd_spaces = re.search(r"^ *[\t\xa0]|:[\t\xa0]", text, re.MULTILINE)
        hint = (
            "; YAML needs plain spaces, not tabs or no-break spaces, in indents and after colons" if odd_spaces else ""
        )
        raise UserError(f"{origin}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: {error}") from None
    except RecursionError:
        raise UserError(f"{origin}: an alias lies inside its own anchor") from None


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _value(node: yaml.Node, keys: Keys) -> Any:
    if node.tag not in _TAGS:
        raise _error_at(node, f"the tag {node.tag} has no meaning here; put quotes around text that starts with !")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, keys)
    if isinstance(node, yaml.SequenceNode):
        return [_value(member, keys) for member in node.value]
    assert isinstance(node, yaml.ScalarNode)
    if node.tag == _TAG + "null":
        return None
    in_entry = (keys[:1] == ("data",) and len(keys) > 1) or (keys[:2] == ("validation", "data") and len(keys) > 2)
    return _typed(node, keys) if in_entry and not node.style else node.value


def _typed(node: yaml.ScalarNode, keys: Keys) -> Any:
    text = node.value
    if _INTEGER.fullmatch(text):
        return int(text)
    if keys[-1] in _COUNTS and "options" not in keys and re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise _error_at(node, f"{keys[-1]}: {text}: the point could mark thousands or decimals; leave it out")
    if _FLOAT.match(text):
        return float(text)
    if re.fullmatch(r"[-+]?\.(inf|Inf|INF)", text):
        return float(text.replace(".", ""))
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if "options" in keys and node.tag != _TAG + "str":
        raise _error_at(
            node, f"{keys[-1]}: {text} is ambiguous; write true, false or a plain number, or quote it as text"
        )
    return text


def _mapping(node: yaml.MappingNode, keys: Keys) -> dict[Any, Any]:
    inherited: dict[Any, Any] = {}
    own: dict[Any, Any] = {}
    lines: dict[str, int] = {}
    for key, member in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _error_at(key, "a key should be a name; put quotes around text that has braces")
        if key.tag == _TAG + "merge":
            for block in member.value if isinstance(member, yaml.SequenceNode) else [member]:
                if not isinstance(block, yaml.MappingNode):
                    raise _error_at(key, "<< should name a block of keys")
                inherited = _mapping(block, keys) | inherited
            continue
        name = _typed(key, keys) if "options" in keys and not key.style and key.value.isdigit() else key.value
        own[name] = _value(member, (*keys, *key.value.split(".")))
        for dotted in dict.fromkeys([key.value, *_leaves(key.value, own[name])]):
            if dotted in lines:
                whole = ".".join([*keys, dotted])
                raise _error_at(
                    key, f"{whole} is given twice, first on line {lines[dotted]}; join the two, or drop one"
                )
            lines[dotted] = key.start_mark.line + 1
    return inherited | own


def _leaves(key: str, value: Any) -> list[str]:
    """Returns the dotted name of each setting in a block, since `a.b: 1` and `a: {b: 1}` are the same."""
    if not isinstance(value, dict):
        return [key]
    return [leaf for name, member in value.items() for leaf in _leaves(f"{key}.{name}", member)]
