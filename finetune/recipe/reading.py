"""From a YAML file and `key=value` words to a Recipe, or to one message that says what is wrong."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from finetune.errors import UserError, suggest
from finetune.recipe.schema import Recipe

MAX_BYTES = 2**20
# Keys whose value is taken as typed: `data.system=Answer: yes or no` is no YAML map.
TEXT_KEYS = ("model", "output", "data.system", "lora.init_from", "wandb.project")


def read_recipe(words: Sequence[str]) -> Recipe:
    """`words` is a command line: a recipe file, `key=value` overrides, or both."""
    files = [word for word in words if "=" not in word or (word.endswith((".yaml", ".yml")) and Path(word).is_file())]
    if len(files) > 1:
        raise UserError(f"expected one recipe and key=value overrides, but got {files[0]} and {files[1]}")
    values: dict[str, Any] = {"output": f"runs/{Path(files[0]).stem if files else 'default'}"}
    if files:
        values |= _flatten(read_yaml(Path(files[0])))
    for word in words:
        if word not in files:
            _override(values, word)
    return _build(Recipe, values, "")


def as_words(values: dict[str, Any]) -> list[str]:
    """The overrides that set these keys."""
    plain = {key for key, value in values.items() if isinstance(value, str) and _is_text(key)}
    return [
        f"{key}={value if key in plain else json.dumps(value, ensure_ascii=False)}" for key, value in values.items()
    ]


def recipe_yaml(recipe: Recipe) -> str:
    """The recipe with every default filled in; `read_recipe` reads it back unchanged."""
    return yaml.safe_dump(json.loads(json.dumps(asdict(recipe))), allow_unicode=True, sort_keys=False)


def read_yaml(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over 1 MB, too large for a recipe: name data as data.train={path}")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"can't read the recipe {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it again as UTF-8") from error
    try:
        tree = _parse(text)
    except yaml.MarkedYAMLError as error:
        raise UserError(_yaml_fault(path, text, error)) from error
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines, such as `model: ...`")
    return tree


def _parse(text: str) -> Any:
    """YAML's values, except that text keys keep what was typed: `system: no` is not False, nor `output: 1.10` 1.1."""
    typed = yaml.load(text, yaml.BaseLoader)  # every scalar as a string
    if not isinstance(typed, dict):
        return typed or {}
    # OmegaConf refuses a ${ that is no interpolation, though in a system prompt it is just text.
    return _as_typed(OmegaConf.to_container(OmegaConf.create(text.replace("${", "$ {"))), typed, "")


def _as_typed(value: Any, typed: Any, key: str) -> Any:
    if isinstance(value, dict) and isinstance(typed, dict):
        prefix = f"{key}." if key else ""
        return {name: _as_typed(item, typed.get(name, item), f"{prefix}{name}") for name, item in value.items()}
    return typed if isinstance(value, str) or (value is not None and _is_text(key)) else value


def _is_text(key: str) -> bool:
    return key in TEXT_KEYS or key == "data.train" or key.startswith("data.columns.")


def _yaml_fault(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    number = error.problem_mark.line + 1 if error.problem_mark else 1
    lines = text.split("\n")[:number]
    for place, line in enumerate(lines, 1):
        if re.match(r" *\t", line):
            return f"{path}, line {place} is indented with a tab: YAML needs spaces"
        if re.match(r" *([\w.]+:)?\xa0", line):
            return f"{path}, line {place} has a no-break space, as pasted from a web page: type a plain space there"
    return (
        f"{path}, line {number} ({lines[-1].strip()[:80]!r}) is not valid YAML: {error.problem}. "
        "Put quotes around text that holds a colon or starts with a symbol"
    )


def _override(values: dict[str, Any], word: str) -> None:
    key, _, text = word.partition("=")
    value: Any = text
    is_list = text.startswith("[") and text.endswith("]")
    is_source = key == "data.train" or (key == "data.valid" and text.startswith(("*", "[")))
    if text == "null" or (is_list if is_source else not _is_text(key)):
        try:
            [value] = _parse(f"{json.dumps(key)}: {text}").values()
        except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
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


def _choices(kind: Any) -> Iterator[Any]:
    for part in get_args(kind):
        yield from [part] if get_origin(kind) is Literal else _choices(part)


def _checked(key: str, value: Any, kind: Any) -> Any:
    if isinstance(value, str) and value.lower() in _choices(kind):  # AdamW
        value = value.lower()
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        described = [part.description for part in get_args(kind)[1:] if getattr(part, "description", None)]
        hint = f"it must be {described[-1]}" if described else suggest(str(value), get_args(kind))
        raise UserError(f"{key} can't be {json.dumps(value, default=str, ensure_ascii=False)}: {hint}") from error
