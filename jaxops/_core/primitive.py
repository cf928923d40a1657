"""A JAX primitive built from a `jax.numpy` reference, with the rules that all ops share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops._core.choice import Implementation
from jaxops._core.dtypes import DType
from jaxops._core.equation import Definition, Equation
from jaxops._core.sharding import explicit


class Options(Protocol):
    """An op's static settings. They count axes from the end, so `vmap` leaves them valid."""

    @property
    def core_rank(self) -> int:
        """The number of trailing axes that are more than batch axes."""

    @property
    def dtypes(self) -> dict[str, DType]:
        """The dtypes that the operands do not show: of results, and of fp8 held as bytes."""


class Op[OperandsT, OptionsT: Options](Primitive):
    """The primitive of a `Definition`.

    All operands have the same batch rank, and broadcast against each other through size 1.
    The reference defines the result types and, unless the op brings its own, the derivatives.
    The rules see whole arrays. A call is split over a mesh only when it is lowered.
    """

    multiple_results = True

    def __init__(self, definition: Definition[OperandsT, OptionsT]) -> None:
        super().__init__(definition.name)
        self.definition = definition
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, **params: self.equation(avals, params).result_types())
        batching.fancy_primitive_batchers[self] = self._batch
        self.define_jvp(self._reference_jvp)
        self.define_transpose(self._reference_transpose)
        for platform in ("cpu", "cuda", None):
            rule = functools.partial(self._lower, platform or "this platform")
            mlir.register_lowering(self, rule, platform=platform)

    def __call__(
        self, operands: OperandsT, options: OptionsT, implementation: Implementation | None
    ) -> list[jax.Array]:
        arrays, tree = jax.tree.flatten(operands)
        params = {"tree": tree, "options": options, "requested": implementation}
        equation = self.equation(list(map(jax.typeof, arrays)), params)
        if equation.mesh.explicit_axes:
            # Operands that agree keep the `jax.numpy` code of the derivative rules well typed.
            agreed, _ = explicit.shardings(equation.labelling, equation.avals)
            arrays = list(map(explicit.reshard, arrays, agreed))
        return list(self.bind(*explicit.vary_alike(arrays), **params))

    def equation(self, avals: Sequence[Any], params: dict[str, Any]) -> Equation:
        return Equation(self.definition, tuple(avals), **params)

    def define_jvp[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Sets `rule(operands, tangents, options, implementation) -> (results, tangents)`.

        `None` stands for a zero tangent, both ways.
        """

        def flat_rule(
            primals: Any, tangents: Any, *, tree: Any, options: Any, requested: Any
        ) -> Any:
            tangents = tree.unflatten(map(_none_if_zero, tangents))
            results, tangents = rule(tree.unflatten(primals), tangents, options, requested)
            types = [jax.typeof(result).to_tangent_aval() for result in results]
            return results, [
                ad.Zero(aval) if tangent is None else explicit.reshard(tangent, aval.sharding)
                for aval, tangent in zip(types, tangents, strict=True)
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
            gradients = rule(cotangents, tree.unflatten(arrays), options, requested)
            return [
                None if gradient is None else explicit.reshard(gradient, array.aval.sharding)
                for gradient, array in zip(tree.flatten_up_to(gradients), arrays, strict=True)
            ]

        ad.primitive_transposes[self] = flat_rule
        return rule

    def _reference_of(self, operands: Any, options: OptionsT) -> Callable[[Any], list[jax.Array]]:
        """The reference as a function of some operands, given by name."""
        arrays, tree = jax.tree.flatten(operands)
        equation = Equation(self.definition, tuple(map(jax.typeof, arrays)), tree, options, None)
        reference = explicit.partitioned_by_xla(
            lambda operands: list(self.definition.reference(operands, options)),
            equation.mesh,
            [aval.sharding.spec for aval in equation.result_types()],
        )
        return lambda changed: reference(operands._replace(**changed))

    def _reference_jvp(
        self, operands: Any, tangents: Any, options: OptionsT, implementation: Implementation | None
    ) -> Any:
        tangents = {name: value for name, value in tangents._asdict().items() if value is not None}
        primals = {name: getattr(operands, name) for name in tangents}
        _, result_tangents = jax.jvp(self._reference_of(operands, options), [primals], [tangents])
        return self(operands, options, implementation), result_tangents

    def _reference_transpose(
        self, cotangents: Any, operands: Any, options: OptionsT, _: Implementation | None
    ) -> Any:
        linear = {
            name: ad.zeros_like_aval(operand.aval)
            for name, operand in operands._asdict().items()
            if ad.is_undefined_primal(operand)
        }
        reference = self._reference_of(operands._replace(**linear), options)
        results, pull_back = jax.vjp(reference, linear)
        (gradients,) = pull_back(
            [
                jnp.zeros_like(result) if cotangent is None else cotangent
                for result, cotangent in zip(results, cotangents, strict=True)
            ]
        )
        return operands._make(map(gradients.get, operands._fields))

    def _batch(
        self, axis: Any, arrays: Any, mapped_axes: Any, *, tree: Any, options: Any, requested: Any
    ) -> Any:
        mapped = [at for at in mapped_axes if at is not None]
        position = None
        if mapped:
            # The first operand is the large one, so its mapped axis stays put wherever it can.
            batch_rank = arrays[0].ndim - (mapped_axes[0] is not None) - options.core_rank
            position = mapped[0] if mapped[0] <= batch_rank else 0
            arrays = [
                jnp.expand_dims(array, position)
                if at is None
                else jnp.moveaxis(array, at, position)
                for array, at in zip(arrays, mapped_axes, strict=True)
            ]
        results = self(tree.unflatten(arrays), options, requested)
        return results, [position] * len(results)

    def _lower(
        self, platform: str, context: mlir.LoweringRuleContext, *values: Any, **params: Any
    ) -> Any:
        return self.equation(context.avals_in, params).lower(platform, context, values)


def _none_if_zero(value: Any) -> Any:
    return None if isinstance(value, ad.Zero) else value
