"""From a YAML file and `key=value` words to a Recipe, or to one message that says what is wrong."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from finetune.errors import UserError, suggest
from finetune.recipe.schema import Recipe

MAX_BYTES = 2**20
# Keys whose value on the command line is taken as typed: `data.system=Answer: yes or no` is no YAML map.
TEXT_KEYS = ("model", "output", "data.system", "lora.init_from", "wandb.project")
NOT_BUILT = {"objective": ("dpo", "orpo"), "lora.variant": ("dora",)}


def read_recipe(words: Sequence[str]) -> Recipe:
    """`words` is a command line: a recipe file, `key=value` overrides, or both."""
    files = [word for word in words if "=" not in word or (word.endswith((".yaml", ".yml")) and Path(word).is_file())]
    if len(files) > 1:
        raise UserError(f"expected one recipe and key=value overrides, but got {files[0]} and {files[1]}")
    values: dict[str, Any] = {"output": f"runs/{Path(files[0]).stem if files else 'default'}"}
    if files:
        values |= _flatten(_read_file(Path(files[0])))
    for word in words:
        if word not in files:
            _override(values, word)
    for key, refused in NOT_BUILT.items():
        if values.get(key) in refused:
            raise UserError(f"{key} is {values[key]}, which this release can't train: leave the key out")
    return _build(Recipe, values, "")


def recipe_yaml(recipe: Recipe) -> str:
    """The recipe with every default filled in; `read_recipe` reads it back unchanged."""
    return OmegaConf.to_yaml(json.loads(json.dumps(asdict(recipe))))


def _read_file(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over 1 MB, too large for a recipe: name data as data.train={path}")
        with path.open("rb") as file:
            # Unresolved, so that ${...} in a system prompt stays text.
            tree = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    except OSError as error:
        raise UserError(f"can't read the recipe {path}: {error.strerror or error}") from error
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines, such as `model: ...`")
    return tree


def _override(values: dict[str, Any], word: str) -> None:
    key, _, text = word.partition("=")
    value: Any = text
    if key not in TEXT_KEYS or text == "null":
        try:
            value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]), resolve=False)["value"]  # type: ignore[index,call-overload]
        except (yaml.YAMLError, OmegaConfBaseException) as error:
            raise UserError(f"can't read the value in {word}: {' '.join(str(error).split())}") from error
    parent, _, entry = key.partition(".")
    name, _, entry = entry.partition(".")
    if entry and (mapping := f"{parent}.{name}") in _keys(Recipe):  # one entry of a map: data.columns.prompt=question
        old = values.get(mapping)
        values[mapping] = (old if isinstance(old, dict) else {}) | {entry: value}
    else:
        values |= _flatten({key: value})


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for item in fields(section):
        yield from _keys(item.type, f"{item.name}.") if is_dataclass(item.type) else [prefix + item.name]


def _flatten(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Values by dotted key. Refuses keys that don't exist."""
    keys = list(_keys(Recipe))
    sections = {key.partition(".")[0] for key in keys if "." in key}
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in keys:
            flat[key] = value
        elif key not in sections:
            elsewhere = [known for known in keys if known.endswith(f".{name}")]
            hint = f"did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(key, [*keys, *sorted(sections)])
            raise UserError(f"the recipe has no key {key}: {hint}")
        elif isinstance(value, dict):
            flat |= _flatten(value, f"{key}.")
        elif value is not None:
            inner = next(known for known in keys if known.startswith(f"{key}."))
            raise UserError(f"{key} is a section, not a value: set its keys, such as {inner}")
    return flat


def _build(section: Any, values: dict[str, Any], prefix: str) -> Any:
    arguments = {}
    for item in fields(section):
        key = prefix + item.name
        if is_dataclass(item.type):
            arguments[item.name] = _build(item.type, values, f"{key}.")
        elif values.get(key, "???") != "???":
            arguments[item.name] = _checked(key, values[key], item.type)
        elif item.default is MISSING and item.default_factory is MISSING:
            raise UserError(f"{key} is missing: set it in the recipe, or add {key}=... to the command")
    return section(**arguments)


def _checked(key: str, value: Any, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        described = [part.description for part in get_args(kind)[1:] if getattr(part, "description", None)]
        hint = f"it must be {described[-1]}" if described else suggest(str(value), get_args(kind))
        raise UserError(f"{key} can't be {json.dumps(value, default=str, ensure_ascii=False)}: {hint}") from error
