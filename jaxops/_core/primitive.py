"""A JAX primitive built from a `jax.numpy` reference, with the rules that all ops share."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AxisType

from jaxops._core.choice import Choice, Implementation, Kernel, choose
from jaxops._core.dtypes import DType


class Options(Protocol):
    """An op's static settings. They count axes from the end, so `vmap` leaves them valid."""

    @property
    def core_rank(self) -> int:
        """The number of trailing axes that are more than batch axes."""

    @property
    def dtypes(self) -> dict[str, DType]:
        """The dtypes that the operands do not show: of results, and of fp8 held as bytes."""


class Op[OperandsT, OptionsT: Options](Primitive):
    """A primitive over a named tuple of operands, in which `None` marks an absent one.

    All operands have the same batch rank, and broadcast against each other through size 1.
    The reference defines the result types and, unless the op brings its own, the derivatives.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        reference: Callable[[OperandsT, OptionsT], Sequence[jax.Array]],
        kernels: Mapping[Implementation, Kernel],
    ) -> None:
        super().__init__(name)
        self.reference = reference
        self.kernels = kernels
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(self._result_types)
        batching.fancy_primitive_batchers[self] = self._batch
        self.define_jvp(self._reference_jvp)
        self.define_transpose(self.reference_transpose)
        for platform in ("cpu", "cuda", None):
            rule = functools.partial(self._lower, platform or "this platform")
            mlir.register_lowering(self, rule, platform=platform)

    def __call__(
        self, operands: OperandsT, options: OptionsT, implementation: Implementation | None
    ) -> list[jax.Array]:
        arrays, tree = jax.tree.flatten(operands)
        return list(
            self.bind(*_vary_alike(arrays), tree=tree, options=options, requested=implementation)
        )

    def define_jvp[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Sets `rule(operands, tangents, options, implementation) -> (results, tangents)`.

        `None` stands for a zero tangent, both ways.
        """

        def flat_rule(
            primals: Any, tangents: Any, *, tree: Any, options: Any, requested: Any
        ) -> Any:
            tangents = tree.unflatten(map(_none_if_zero, tangents))
            results, tangents = rule(tree.unflatten(primals), tangents, options, requested)
            return results, [
                ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
                for result, tangent in zip(results, tangents, strict=True)
            ]

        ad.primitive_jvps[self] = flat_rule
        return rule

    def define_transpose[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Sets `rule(cotangents, operands, options, implementation) -> cotangents of operands`.

        Linear operands arrive as `ad.UndefinedPrimal`, and `None` stands for a zero cotangent.
        """

        def flat_rule(
            cotangents: Any, *arrays: Any, tree: Any, options: Any, requested: Any
        ) -> Any:
            cotangents = list(map(_none_if_zero, cotangents))
            if all(cotangent is None for cotangent in cotangents):
                return [None] * len(arrays)
            return tree.flatten_up_to(rule(cotangents, tree.unflatten(arrays), options, requested))

        ad.primitive_transposes[self] = flat_rule
        return rule

    def reference_transpose(
        self, cotangents: Any, operands: Any, options: OptionsT, _: Implementation | None
    ) -> Any:
        linear = {
            name: ad.zeros_like_aval(operand.aval)
            for name, operand in operands._asdict().items()
            if ad.is_undefined_primal(operand)
        }
        results, pull_back = jax.vjp(self._reference_of(operands, options), linear)
        (gradients,) = pull_back(
            [
                jnp.zeros_like(result) if cotangent is None else cotangent
                for result, cotangent in zip(results, cotangents, strict=True)
            ]
        )
        return operands._make(map(gradients.get, operands._fields))

    def choose(
        self,
        avals: Sequence[Any],
        platform: str,
        devices: int,
        *,
        tree: Any,
        options: Any,
        requested: Any,
    ) -> Choice:
        """The implementation for one equation of a program that runs on `devices` devices."""
        mesh = avals[0].sharding.mesh
        kinds = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
        manual_devices = math.prod(size for size, kind in kinds if kind == AxisType.Manual)
        return choose(
            self.name,
            self.kernels,
            tree.unflatten(avals),
            options,
            requested=requested,
            platform=platform,
            partitions=devices // manual_devices,
        )

    def _reference_of(self, operands: Any, options: OptionsT) -> Callable[[Any], list[jax.Array]]:
        """The reference as a function of some operands, given by name."""
        return lambda changed: list(self.reference(operands._replace(**changed), options))

    def _reference_jvp(
        self, operands: Any, tangents: Any, options: OptionsT, implementation: Implementation | None
    ) -> Any:
        tangents = {name: value for name, value in tangents._asdict().items() if value is not None}
        primals = {name: getattr(operands, name) for name in tangents}
        _, result_tangents = jax.jvp(self._reference_of(operands, options), [primals], [tangents])
        return self(operands, options, implementation), result_tangents

    def _result_types(self, *avals: Any, tree: Any, options: OptionsT, requested: Any) -> Any:
        traced = jax.make_jaxpr(lambda operands: self.reference(operands, options))
        return [aval.update(weak_type=False) for aval in traced(tree.unflatten(avals)).out_avals]

    def _batch(self, axis: Any, arrays: Any, mapped_axes: Any, **params: Any) -> Any:
        mapped = [at for at in mapped_axes if at is not None]
        if not mapped:
            results = self.bind(*arrays, **params)
            return results, [None] * len(results)
        # The first operand is the large one, so its mapped axis stays put wherever it can.
        batch_rank = arrays[0].ndim - (mapped_axes[0] is not None) - params["options"].core_rank
        position = mapped[0] if mapped[0] <= batch_rank else 0
        aligned = [
            jnp.expand_dims(array, position) if at is None else jnp.moveaxis(array, at, position)
            for array, at in zip(arrays, mapped_axes, strict=True)
        ]
        results = self.bind(*aligned, **params)
        return results, [position] * len(results)

    def _lower(
        self, platform: str, context: mlir.LoweringRuleContext, *values: Any, **params: Any
    ) -> Any:
        devices = _device_count(context.module_context.axis_context)
        implementation = self.choose(context.avals_in, platform, devices, **params).implementation

        def run(*arrays: jax.Array) -> Sequence[jax.Array]:
            operands, options = params["tree"].unflatten(arrays), params["options"]
            if implementation == "xla":
                return self.reference(operands, options)
            return self.kernels[implementation].run(operands, options, platform)

        return mlir.lower_fun(run, multiple_results=True)(context, *values)


def _none_if_zero(value: Any) -> Any:
    return None if isinstance(value, ad.Zero) else value


def _device_count(axis_context: Any) -> int:
    if isinstance(axis_context, mlir.SPMDAxisContext):
        return int(axis_context.mesh.size)
    return int(axis_context.num_devices)


def _vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, makes all arrays vary over the same axes. Its transpose is the psum."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(sorted(union - own)), to="varying") if union - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]
