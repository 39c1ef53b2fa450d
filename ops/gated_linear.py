import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from encfuse.ops import bounds, checks, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register


@dataclass
class GatedLinear(Op[Tensor]):
    """`activation(gate) * up`, where `weights` and `biases` are those of the gate and of the up projection.

    `inputs` holds their one input, or one for each. `bounds` is empty, or holds the lower and upper bounds of
    the gate, of the up projection, and of the result; any may be None. With `scales`, the one input is FP8
    from `quantise`, and so are the products.
    """

    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    bounds: Sequence[Tensor | None]
    activation: str = "gelu_tanh"
    scales: Tensor | None = None
    live_rows: Tensor | None = None

    def check(self) -> None:
        product.check_parallel(self.inputs, self.weights, self.biases, (2,), self.scales)
        checks.live_rows(self.live_rows, self.inputs[0])
        bounds.check("bounds", self.bounds, (0, 3), self.weights[0])
        checks.one_of("activation", self.activation, product.ACTIVATIONS)

    def check_kernel(self) -> None:
        product.check_kernel(self.inputs[0], self.weights[0], self.scales)

    def allocate(self) -> Tensor:
        return self.weights[0].new_empty(product.output_shape(self.inputs[0], self.weights[0]))

    def reference(self) -> Tensor:
        limits = bounds.pairs(self.bounds, 3)
        gate, up = (
            bounds.clip(
                product.reference(self.inputs[-i], self.weights[i], self.biases[i], self.scales), *limits[i]
            )
            for i in (0, 1)
        )
        gated = (product.ACTIVATIONS[self.activation](gate) * up).to(self.weights[0].dtype)
        return bounds.clip(gated, *limits[2]).contiguous()

    def flops(self) -> int:
        return 2 * product.flops(self.inputs[0], self.weights[0])

    def _products(self) -> list[product.Product]:
        """Two inputs would crowd one tile's stages, so each gets a launch of its own."""
        plain = dataclasses.replace(
            product.Product.of(
                self.inputs[0], self.weights[:1], scales=self.scales, live_rows=self.live_rows
            ),
            is_clipped=bool(self.bounds),
        )
        if len(self.inputs) == 2:
            return [
                dataclasses.replace(plain, activation=self.activation),
                dataclasses.replace(plain, combine="multiply"),
            ]
        shape = dataclasses.replace(plain.shape, weights_in_tile=2)
        return [dataclasses.replace(plain, shape=shape, activation=self.activation, combine="gate")]

    def kernels(self) -> set[Kernel]:
        return {kernel for step in self._products() for kernel in step.kernels()}

    def launch(self, outputs: Tensor) -> None:
        gate, up, result = bounds.addresses(*bounds.pairs(self.bounds, 3))
        *first, last = self._products()
        if not first:
            last.launch(self.inputs, self.weights, self.biases, [outputs], bounds=(gate, up, result))
            return
        first[0].launch(self.inputs[:1], self.weights[:1], self.biases[:1], [outputs], bounds=(gate,))
        last.launch(
            self.inputs[1:], self.weights[1:], self.biases[1:], [outputs], outputs, bounds=(up, up, result)
        )


gated_linear = register(GatedLinear)
