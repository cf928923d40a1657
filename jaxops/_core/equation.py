"""One use of a primitive in a program: its result types, and the code that it is lowered to."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxops._core.chip import assume_chip, target_chip
from jaxops._core.choice import Choice, Implementation, Kernel, choose
from jaxops._core.sharding import automatic, explicit
from jaxops._core.sharding.axes import Axes, Labelling, Shard

# Computes the results of whole operands on one device.
type Run[OperandsT, OptionsT] = Callable[[OperandsT, OptionsT], Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition[OperandsT, OptionsT]:
    """What an op computes. Operands are a named tuple, in which `None` marks an absent one."""

    name: str
    reference: Run[OperandsT, OptionsT]
    axes: Callable[[OperandsT, OptionsT], Axes]
    on_shard: Callable[[Run[OperandsT, OptionsT], OperandsT, OptionsT, Shard], Sequence[jax.Array]]
    """Computes one device's results, with a `Run` and the collectives that the split needs."""
    kernels: Mapping[Implementation, Kernel] = dataclasses.field(default_factory=dict)
    reference_has_loops: bool = False
    """XLA would gather the operands of a loop, so it is asked to split the call by its axes."""


@dataclasses.dataclass(frozen=True)
class Equation:
    definition: Definition[Any, Any]
    avals: tuple[Any, ...]
    tree: Any
    options: Any
    requested: Implementation | None

    @property
    def mesh(self) -> AbstractMesh:
        return explicit.mesh_of(self.avals)

    @functools.cached_property
    def labelling(self) -> Labelling:
        operands = self.tree.unflatten(self.avals)
        return Labelling(self.definition.axes(operands, self.options), operands, self._shapes)

    def result_types(self) -> list[Any]:
        _, shardings = explicit.shardings(self.labelling, self.avals)
        return [
            self.avals[0].update(
                shape=result.shape, dtype=result.dtype, sharding=sharding, weak_type=False
            )
            for result, sharding in zip(self._shapes, shardings, strict=True)
        ]

    def lower(self, platform: str, context: mlir.LoweringRuleContext, values: Sequence[Any]) -> Any:
        mesh = self.mesh
        typed = math.prod(mesh.shape[axis] for axis in (*mesh.manual_axes, *mesh.explicit_axes))
        if automatic.device_count(context.module_context) > typed:
            return self._lower_on_automatic_axes(platform, context, values)

        def compute(*arrays: jax.Array) -> Sequence[jax.Array]:
            if not mesh.explicit_axes:
                return self._run(platform, self.tree.unflatten(arrays), self.options)
            on_shard = functools.partial(self._on_shard, platform)
            return explicit.on_each_shard(on_shard, self.labelling, self._gathered, arrays)

        return mlir.lower_fun(compute)(context, *values)

    @functools.cached_property
    def _shapes(self) -> list[jax.ShapeDtypeStruct]:
        with jax.sharding.use_abstract_mesh(explicit.NO_MESH), jax.enable_x64(self._needs_x64):
            untyped = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.avals]
            return jax.make_jaxpr(self._reference)(*untyped).out_avals

    @property
    def _needs_x64(self) -> bool:
        """The program may have been traced with x64 on, and be lowered with it off."""
        is_wide = (aval.dtype.itemsize == 8 and aval.dtype != jnp.complex64 for aval in self.avals)
        return jax.config.jax_enable_x64 or any(is_wide)

    @property
    def _gathered(self) -> Collection[Hashable]:
        is_forced = self.requested in self.definition.kernels
        return self.labelling.whole_for_kernels if is_forced else ()

    def _reference(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(self.definition.reference(self.tree.unflatten(arrays), self.options))

    def _choose(self, platform: str, operands: Any, options: Any, obstacle: str | None) -> Choice:
        name, kernels = self.definition.name, self.definition.kernels
        return choose(name, kernels, operands, options, self.requested, platform, obstacle)

    def _run(self, platform: str, operands: Any, options: Any) -> Sequence[jax.Array]:
        choice = self._choose(platform, operands, options, None)
        self._record(operands, choice)
        if choice.implementation == "xla":
            return self.definition.reference(operands, options)
        return self.definition.kernels[choice.implementation].run(operands, options, platform)

    def _on_shard(self, platform: str, arrays: Sequence[jax.Array], shard: Shard) -> Any:
        run = functools.partial(self._run, platform)
        return self.definition.on_shard(run, self.tree.unflatten(arrays), self.options, shard)

    def _lower_on_automatic_axes(
        self, platform: str, context: mlir.LoweringRuleContext, values: Sequence[Any]
    ) -> Any:
        """XLA partitions the reference by itself, and asks for the shards of a kernel."""
        mesh, operands = self.mesh, self.tree.unflatten(self.avals)
        specs = [aval.sharding.spec for aval in context.avals_out]
        obstacle = automatic.obstacle(context.module_context, mesh)
        kernel = self.definition.kernels.get(self.requested or "xla")
        if kernel and kernel.interpreted_on_cpu and platform == "cpu":
            obstacle = f"the interpreter cannot run on automatic mesh axes; {automatic.REMEDY}"
        implementation, reason = self._choose(platform, operands, self.options, obstacle)
        splits_reference = self.definition.reference_has_loops and not obstacle
        if implementation == "xla" and not splits_reference:
            self._record(operands, Choice(implementation, reason))
            reference = explicit.partitioned_by_xla(self._reference, mesh, specs)
            return mlir.lower_fun(reference)(context, *values)

        if implementation != "xla":
            reason += f", on each shard that XLA makes; to export it, {automatic.REMEDY}"
        self._record(operands, Choice(implementation, reason))
        chip, has_x64 = target_chip(), self._needs_x64

        def on_shard(arrays: Sequence[jax.Array], shard: Shard) -> Any:
            # XLA calls this later, and may do so on another thread.
            with assume_chip(chip), jax.enable_x64(has_x64):
                return self._on_shard(platform, arrays, shard)

        identity = repr((self.definition.name, self.tree, self.options, self.requested, chip))
        results = automatic.lower(
            context,
            values,
            on_shard,
            self._reference,
            self.labelling,
            self._gathered,
            mesh,
            identity,
        )
        with_types = explicit.partitioned_by_xla(lambda *arrays: list(arrays), mesh, specs)
        return mlir.lower_fun(with_types)(context.replace(avals_in=context.avals_out), *results)

    def _record(self, operands: Any, choice: Choice) -> None:
        record(self, (operands, choice))


class Expansion(NamedTuple):
    """What a group of `jaxops.fuse` is lowered to."""

    jaxpr: Any
    fused: tuple[str, ...] = ()
    """The operations of the group, if one call computes them."""
    refusal: str | None = None
    """Why none does."""


# For an `Equation`, one device's operands and their `Choice`. For a group's jaxpr, its `Expansion`.
type Choices = dict[Hashable, Any]

_choices: contextvars.ContextVar[Choices | None] = contextvars.ContextVar("choices", default=None)


def record(lowered: Hashable, outcome: Any) -> None:
    if (choices := _choices.get()) is not None:
        choices[lowered] = outcome


@contextlib.contextmanager
def record_choices() -> Iterator[Choices]:
    """Collects what serves each equation that is lowered."""
    choices: Choices = {}
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)
