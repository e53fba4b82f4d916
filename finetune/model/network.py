"""An mlx-lm model of which nothing is in memory until it is asked for, a block at a time."""

import re
import runpy
from collections.abc import Iterable
from functools import reduce
from operator import eq
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import _get_classes, load_model

from finetune import device
from finetune.errors import UserError
from finetune.model.files import ModelFiles
from finetune.model.projections import Matrix, Projection, Table, take_over

Weights = dict[str, mx.array]
GROUP_SIZE = 64  # when quantising while loading


class Network:
    """Weights that aren't loaded are NaN and take no memory: using one by mistake can't give a plausible result."""

    def __init__(self, files: ModelFiles, quantize: int | None = None) -> None:
        self.files, self._quantize = files, quantize
        self._classes = _own_classes(files)
        self._stream = mx.new_stream(mx.cpu)  # a GPU must never wait for the disk: Metal would time out
        self.model, self.config, _ = self._open(from_config=bool(files.missing(files.shards())))
        self.family: str = self.config["model_type"]
        self.text_config: dict[str, Any] = self.config.get("text_config") or self.config
        take_over(self.model)
        self.model.train()  # some families have a differentiable path only in this mode
        for module in self.model.modules():
            if isinstance(module, nn.Dropout):
                module.eval()
        self.blocks: list[Any] = list(self.model.layers)
        names = {id(module): name for name, module in self.model.named_modules()}
        self.block_names = [names[id(block)] for block in self.blocks]

        parameters = _parameters(self.model)
        self._blank = {name: _blank(array.shape, array.dtype) for name, array in parameters.items()}
        # Matrices stay as stored on every device; what else is floating takes the activations' type.
        matrices = {name for name, module in self.model.named_modules() if isinstance(module, Projection | Table)}
        self.widened = {
            name
            for name, array in parameters.items()
            if mx.issubdtype(array.dtype, mx.floating) and (name.endswith(".bias") or _parent(name) not in matrices)
        }
        self.block_weights = [
            [f"{prefix}.{name}" for name in _parameters(block)]
            for prefix, block in zip(self.block_names, self.blocks, strict=True)
        ]
        self._find_ends(set(parameters).difference(*self.block_weights))
        self.release_all()

    def _find_ends(self, outside: set[str]) -> None:
        layers = {name: module for name, module in self.model.named_modules() if f"{name}.weight" in outside}
        tables = {name: Matrix.of(m) for name, m in layers.items() if isinstance(m, Table)}
        # There may be others, for positions or for each block.
        sizes = self.text_config.get("vocab_size"), self.text_config.get("hidden_size")
        table = max(tables, key=lambda name: (*map(eq, tables[name].shape, sizes), tables[name].shape), default=None)
        if table is None:
            raise UserError(f"{self.family} models have no token embedding that this release can drive")
        self.vocabulary, self.hidden = tables[table].shape
        heads = [n for n, m in layers.items() if isinstance(m, Projection) and Matrix.of(m).shape[0] == self.vocabulary]
        head = heads[0] if heads else table
        self.table, self.head = layers[table], layers[head]
        self.embedding_weights = sorted(name for name in outside if _parent(name) not in heads)
        self.head_weights = sorted(name for name in outside if _parent(name) == head or _parent(name) not in tables)
        floats = [array.dtype for array in tables[table].parts if mx.issubdtype(array.dtype, mx.floating)]
        self.dtype = floats[0] if floats else mx.bfloat16

    def _open(self, from_config: bool = False) -> tuple[Any, dict[str, Any], set[str]]:
        """The stock model with lazy weights, its config, and the names that the files at hand supplied."""
        stored: set[str] = set()

        def classes(config: dict[str, Any]) -> tuple[type, type]:
            stock, arguments = self._classes or _get_classes(config)

            def load_weights(model: nn.Module, weights: list[tuple[str, mx.array]], strict: bool) -> None:
                if not from_config:
                    shapes = {name: array.shape for name, array in _parameters(model).items()}
                    if wrong := next((name for name, w in weights if shapes.get(name, w.shape) != w.shape), None):
                        raise ValueError(f"{wrong} doesn't have the shape that config.json gives it")
                    stored.update(name for name, _ in weights)
                    stock.load_weights(model, weights, strict=False)

            members: dict[str, Any] = {"load_weights": load_weights}
            if from_config:
                members["sanitize"] = lambda _model, _weights: {}
            return type(stock.__name__, (stock,), members), arguments

        try:
            with mx.stream(self._stream):
                model, config = load_model(
                    self.files.folder,
                    lazy=True,
                    strict=False,
                    model_config={"model_file": None},
                    get_model_classes=classes,
                )
                if from_config:
                    _shape_as_stored(model, config)
                if self._quantize:
                    if config.get("quantization"):
                        raise UserError(f"quantize is set, but {self.files.name} is already quantised: leave it out")
                    _quantize(model, {"group_size": GROUP_SIZE, "bits": self._quantize})
                    stored |= {f"{_parent(name)}.{part}" for name in stored for part in ("scales", "biases")}
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise UserError(f"mlx-lm can't load the model {self.files.name}: {error}") from error
        return model, config, stored

    @property
    def weight_names(self) -> list[str]:
        return list(self._blank)

    def shards(self, blocks: range, outer: Iterable[str]) -> list[str]:
        """The files that hold these blocks and these weights from outside the blocks."""
        outer = set(outer)

        def wanted(tensor: str) -> bool:
            if number := re.search(r"\.(\d+)\.", tensor):
                return int(number[1]) in blocks or tensor in outer
            return tensor in outer or (bool(outer) and tensor not in self._blank)  # renamed as it is loaded

        return self.files.shards(wanted)

    def read(self, names: Iterable[str], as_stored: bool = False) -> Weights:
        """Lazy arrays: each is read from disk when it is evaluated, and freed when it is dropped."""
        model, _, stored = self._open()
        weights = _parameters(model)
        result = {}
        for name in names:
            if name not in stored:
                raise UserError(f"the files of the model {self.files.name} lack the tensor {name}")
            if weights[name].shape != self._blank[name].shape:
                raise UserError(f"{name} in {self.files.name} is not quantised in the way that config.json says")
            with mx.stream(self._stream):
                result[name] = (
                    weights[name] if as_stored else weights[name].astype(self._type(name, weights[name].dtype))
                )
        return result

    def zeros(self, names: Iterable[str]) -> Weights:
        """Weights of the real size for measuring, before any are downloaded."""
        return {name: mx.zeros(self._blank[name].shape, self._type(name, self._blank[name].dtype)) for name in names}

    def install(self, weights: Weights) -> None:
        mx.eval(weights)
        self.model.update(tree_unflatten(list(weights.items())))

    def release(self, names: Iterable[str]) -> None:
        self.model.update(tree_unflatten([(name, self._blank[name]) for name in names]))

    def release_all(self) -> None:
        self.release(self._blank)

    def nbytes(self, names: Iterable[str], cpu: bool = False) -> int:
        return sum(4 * self._blank[n].size if cpu and n in self.widened else self._blank[n].nbytes for n in names)

    def block_list(self) -> list[Any] | None:
        """The list that the model's own forward pass goes through; `model.layers` may be a copy."""
        path = _parent(self.block_names[0])
        if self.block_names != [f"{path}.{i}" for i in range(len(self.blocks))]:
            return None
        return reduce(lambda parent, key: parent[int(key) if key.isdigit() else key], path.split("."), self.model)

    def _type(self, name: str, stored: mx.Dtype) -> mx.Dtype:
        return device.activation_type(stored) if name in self.widened else stored


def _own_classes(files: ModelFiles) -> tuple[Any, Any] | None:
    """Of a model that brings its own code, if that is allowed to run."""
    if not (files.remote_code and (file := files.config().get("model_file"))):
        return None
    try:
        members = runpy.run_path(str(files.folder / file))
        return members["Model"], members["ModelArgs"]
    except (OSError, ImportError, KeyError) as error:
        raise UserError(f"can't load the code of the model {files.name}, {file}: {error!r}") from error


def _parameters(module: nn.Module) -> Weights:
    return dict(tree_flatten(module.parameters()))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _blank(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    return mx.broadcast_to(mx.array(mx.nan if mx.issubdtype(dtype, mx.floating) else 0, dtype), shape)


def _shape_as_stored(model: nn.Module, config: dict[str, Any]) -> None:
    """Without the files' headers, gives a model the types and quantisation that its config names."""
    named = config.get("dtype") or config.get("torch_dtype") or config.get("text_config", {}).get("dtype")
    model.set_dtype({"float32": mx.float32, "float16": mx.float16}.get(named, mx.bfloat16))
    if config.get("quantization"):
        _quantize(model, config["quantization"])


def _quantize(model: nn.Module, settings: dict[str, Any]) -> None:
    """Chooses layers as `mlx_lm.convert` does. `settings` may name layers that differ from the rest."""

    def chosen(path: str, module: nn.Module) -> Any:
        if not hasattr(module, "to_quantized") or path in settings:
            return hasattr(module, "to_quantized") and settings[path]
        divisible = module.weight.shape[-1] % settings["group_size"] == 0
        return divisible and (getattr(model, "quant_predicate", None) or (lambda *_: True))(path, module)

    nn.quantize(
        model, settings["group_size"], settings["bits"], mode=settings.get("mode", "affine"), class_predicate=chosen
    )
