"""VRUM, the voxel refinement upsampling module (eq. 12-14)."""

import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_gmln.architectures import ops


class RefinedUpsampling(nn.Module):
    """[B, D, H, W, inputs] -> [B, 2D, 2H, 2W, outputs].

        X_trans = ConvTranspose(LeakyReLU(Conv(Interpolate(X))))                (12)
        X_out = ReLU(BatchNorm(Conv([ConvTranspose_3(X), ConvTranspose_5(X)])))  (13)
        output = Conv([X_trans, X_out])                                         (14)

    Linear layers that follow each other are one linear layer, so each such chain runs as one kernel: the
    interpolation with its convolution, eq. 13 up to its norm, and eq. 12's last layer with its half of eq. 14.
    A 1x1x1 `head` joins the last chain, so that only its channels are ever computed.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.smooth = nn.Conv3d(inputs, outputs, 3)
        self.sharpen = nn.ConvTranspose3d(outputs, outputs, 3, padding=1)
        self.fine = nn.ConvTranspose3d(inputs, outputs, 3, stride=2, padding=1, output_padding=1)
        self.coarse = nn.ConvTranspose3d(inputs, outputs, 5, stride=2, padding=2, output_padding=1)
        self.scale_fusion = nn.Linear(2 * outputs, outputs)
        self.norm = nn.BatchNorm3d(outputs)
        self.branch_fusion = nn.Linear(2 * outputs, outputs)

    def forward(self, x: Tensor, head: nn.Linear | None = None) -> Tensor:
        assert self.smooth.bias is not None
        smooth_kernel, detail_matrix, bias = self._output_kernels(head)
        # Eq. 12 and 13, each with its half of eq. 14. Reusing the names frees each wide volume early.
        smooth = ops.double_then_conv(x, self.smooth.weight, self.smooth.bias, activation="leaky_relu")
        smooth = ops.narrow_conv(smooth, smooth_kernel, bias)
        return ops.add_(smooth, ops.unpack(ops.pointwise(self._detail(x), detail_matrix)))

    def _detail(self, x: Tensor) -> Tensor:
        if self.norm.training:
            return ops.batch_norm(ops.transposed_conv(x, *self._detail_kernel()), self.norm, relu=True)
        return ops.transposed_conv(x, *self._normalised_detail_kernel(), activation="relu")

    @ops.once_per_weights
    def _normalised_detail_kernel(self) -> tuple[Tensor, Tensor]:
        return ops.fold_batch_norm(*self._detail_kernel(), self.norm)

    @ops.once_per_weights
    def _detail_kernel(self) -> tuple[Tensor, Tensor]:
        """Both transposed convolutions of eq. 13 and their fusion, as one 5^3 kernel."""
        of_fine, of_coarse = self.scale_fusion.weight.chunk(2, 1)
        fine, fine_bias = _chain_transposed(of_fine, self.fine)
        coarse, coarse_bias = _chain_transposed(of_coarse, self.coarse)
        return F.pad(fine, (1,) * 6) + coarse, fine_bias + coarse_bias + self.scale_fusion.bias

    @ops.once_per_weights
    def _output_kernels(self, head: nn.Linear | None) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 12's last convolution, eq. 14 and the head: a kernel, a matrix and their bias."""
        fusion: Tensor = self.branch_fusion.weight
        bias: Tensor = self.branch_fusion.bias
        if head is not None:
            fusion, bias = head.weight @ fusion, head.weight @ bias + head.bias
        of_smooth, of_detail = fusion.chunk(2, 1)
        kernel, kernel_bias = _chain_transposed(of_smooth, self.sharpen)
        return kernel.flip(2, 3, 4), of_detail, bias + kernel_bias  # at stride 1, transposing only mirrors


def _chain_transposed(matrix: Tensor, conv: nn.ConvTranspose3d) -> tuple[Tensor, Tensor]:
    assert conv.bias is not None
    return ops.chain(matrix, conv.weight.transpose(0, 1), conv.bias)
