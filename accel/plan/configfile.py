"""A --config file in JSON, YAML or TOML."""

import re
import sys
from pathlib import Path
from typing import Any

from accel.errors import SettingsError
from accel.plan.jsonfile import MAX_DEPTH, config_text, parse_json
from accel.plan.values import shown

_FIRST_ENTRY = re.compile(r"^[ \t]*[^#\s].*", re.MULTILINE)
# YAML 1.2's scalars, and yes and no. PyYAML's own take 1e-3 for text, 010 for eight and 12:30 for 750.
_YAML_SCALARS = {
    "null": r"~|null|",
    "bool": r"true|false|yes|no|on|off",
    "int": r"[-+]?\d(_?\d){0,99}",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?",
}


def read_config(path: str) -> dict[str, Any]:
    """The first entry shows the language. Where it does not, the name decides."""
    text, suffix = config_text(path), Path(path).suffix.lower()
    first = match[0].strip() if (match := _FIRST_ENTRY.search(text)) else ""
    if re.match(r"""["']?[\w.-]+["']?\s*=""", first) or (suffix == ".toml" and first.startswith("[")):
        return _parse_toml(text, path)
    if re.match(r"""---|%YAML|["']?[\w-]+["']?\s*:""", first) or (first and suffix in (".yaml", ".yml")):
        return _parse_yaml(text, path)
    return parse_json(text, path)


def _parse_toml(text: str, name: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(
            f'{name} is not TOML: {error}. Write each setting as name = value, with text in "quotes".'
        ) from None


def _parse_yaml(text: str, name: str) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise SettingsError(f"{name} has the key {shown(key.value)} twice. Keep one.")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    for tag, pattern in _YAML_SCALARS.items():
        Loader.add_implicit_resolver(
            f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z", re.I | re.A), None
        )
    Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))
    try:
        depth, collections = 0, set()
        for event in yaml.parse(text, Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
                collections.add(event.anchor)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            # Aliases of lists can make a small file stand for billions of values.
            if depth > MAX_DEPTH or (isinstance(event, yaml.AliasEvent) and event.anchor in collections):
                raise SettingsError(
                    f"{name} nests more than {MAX_DEPTH} levels deep, or has an alias of a list or a "
                    "mapping. Write the values out."
                )
        content = yaml.load(text, Loader)
    except SettingsError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}," if mark else name
        raise SettingsError(
            f"{where} is not plain YAML: {getattr(error, 'problem', None) or error}. "
            "Write each setting as name: value, and indent with spaces."
        ) from None
    if not isinstance(content, dict):
        raise SettingsError(f"{name} holds {shown(content)}, not settings. Write each as name: value.")
    return content
