"""What every rank knows before weights load: the recipe, the model's shape, and the plan."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from finetune import device
from finetune.cluster.probing import measure_links
from finetune.cluster.world import World
from finetune.model.adapters import Adapters
from finetune.model.families import model_size
from finetune.model.files import ModelFiles, copies_that_differ, describe_model
from finetune.model.network import Network
from finetune.model.probe import BlockProbe
from finetune.planning.hosts import budgets, by_rank
from finetune.planning.inputs import Host, ModelSize, Workload
from finetune.planning.plan import Plan
from finetune.recipe import Recipe

# Measured speeds this close are taken as equal: acting on the noise would cost more than it gains.
SAME_SPEED = 1.2


@dataclass(frozen=True)
class Model:
    network: Network
    adapters: Adapters
    size: ModelSize

    @staticmethod
    def open(recipe: Recipe, files: ModelFiles) -> "Model":
        network = Network(files, recipe.quantize)
        adapters = Adapters(network, recipe.lora)
        return Model(network, adapters, model_size(network, adapters, recipe.quantize))


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    network: Network
    adapters: Adapters
    size: ModelSize
    hosts: tuple[Host, ...]
    plan: Plan

    @property
    def wire_type(self) -> mx.Dtype:
        return wire_type(self.network, self.hosts)

    @property
    def row_bytes(self) -> int:
        return self.size.hidden * self.wire_type.size


def wire_type(network: Network, hosts: tuple[Host, ...]) -> mx.Dtype:
    """Of hidden states between ranks and in the frozen cache: the widest that any rank computes in."""
    return network.dtype if all(host.gpu for host in hosts) else mx.float32


def with_node_batches(recipe: Recipe, names: list[str]) -> Recipe:
    """`batch.per_node` as a list by rank, with its sum as `batch.size`."""
    if recipe.batch.per_node is None:
        return recipe
    shares: list[int] = by_rank("batch.per_node", recipe.batch.per_node, names)
    return replace(recipe, batch=replace(recipe.batch, per_node=tuple(shares), size=sum(shares)))


def open_everywhere(world: World, recipe: Recipe, model: Model | None) -> Model:
    """Rank 0's model on every rank, at the same revision and with the same sizes."""
    revision = world.broadcast((model.network.files.revision or "") if model else None, str)
    size = world.broadcast(model.size if model else None, ModelSize)
    if model is None:
        network = Network(describe_model(recipe.model, revision or None, recipe.remote_code), recipe.quantize)
        model = Model(network, Adapters(network, recipe.lora), size)
    if world.size > 1:
        samples = world.gather(model.network.files.samples(), dict[str, str])
        if differences := copies_that_differ(world.names, samples):
            world.refuse(differences[0])
    return model


def survey(world: World, recipe: Recipe, model: Model, work: Workload) -> tuple[Host, ...]:
    """Each rank's memory, speed and link, measured on its own device."""
    stated = world.broadcast(budgets(recipe.runtime.memory, world.names) if world.is_root else None, list[int | None])
    limit = stated[world.rank] or device.usable_memory(world.sharing)
    links = [link.rate for link in measure_links(world)] or [Host.link]
    device.reserve(limit, min(limit // 8, 2**28))
    probe = BlockProbe(model.network, model.adapters, model.size, limit)
    footprint = probe.footprint(work.longest)
    flops = probe.flops(round(work.mean), world.barrier)
    own = Host(
        world.rank, world.names[world.rank], device.current().is_gpu, limit, flops, links[max(0, world.rank - 1)]
    )
    hosts = world.gather(replace(own, footprint=footprint), Host)
    mx.clear_cache()
    mx.reset_peak_memory()
    speeds = np.array([host.flops for host in hosts])
    groups = np.zeros(len(hosts))  # each host's group, by the speed of its slowest member
    for i in np.argsort(speeds):
        groups[i] = groups.max() if speeds[i] < SAME_SPEED * groups.max() else speeds[i]
    return tuple(replace(host, flops=float(speeds[groups == groups[i]].mean())) for i, host in enumerate(hosts))
