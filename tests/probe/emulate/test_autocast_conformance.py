"""Holds the emulator's autocast to torch's real CUDA autocast, which runs on fake CUDA tensors with no GPU."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

NO_CPU_KERNEL = {
    "_cudnn_rnn",
    "_scaled_dot_product_flash_attention",
    "_thnn_fused_gru_cell",
    "_thnn_fused_lstm_cell",
    "cudnn_convolution",
    "cudnn_convolution_transpose",
}


@dataclass
class Operand:
    shape: tuple
    dtype: torch.dtype | None


def f(*shape):
    return Operand(shape, None)


def i(*shape):
    return Operand(shape, torch.int64)


V, M, B = f(3), f(3, 3), f(3, 3, 3)
IMAGE = {rank: f(2, 2, *[3] * rank) for rank in (1, 2, 3)}
CONVOLUTION = (IMAGE[2], IMAGE[2], None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
SAMPLES = {
    name: arguments
    for names, arguments in [
        ("acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh softplus tan", (M,)),
        ("linalg_matrix_norm.str_ord linalg_vector_norm norm.Scalar nuclear_norm pdist prod sum", (M,)),
        ("linalg_matrix_sqrth", (M,)),
        ("cumprod cumsum log_softmax.int prod.dim_int softmax.int linalg_matrix_norm", (M, 1)),
        ("frobenius_norm.dim logsumexp sum.dim_IntList", (M, [1])),
        ("nuclear_norm.dim", (M, [0, 1])),
        ("norm.ScalarOpt_dim", (M, 2, [1])),
        ("pow.Tensor_Scalar", (M, 2)),
        ("pow.Scalar", (2, M)),
        ("renorm", (M, 2, 0, 1.0)),
        ("atan2 cdist cosine_similarity dist linalg_vecdot matmul mm pow.Tensor_Tensor", (M, M)),
        ("binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss kl_div", (M, M)),
        ("l1_loss mse_loss smooth_l1_loss soft_margin_loss", (M, M)),
        ("cross dot vdot", (V, V)),
        ("mv prelu", (M, V)),
        ("addcdiv addcmul addmm margin_ranking_loss triplet_margin_loss", (M, M, M)),
        ("cosine_embedding_loss linear", (M, M, V)),
        ("addmv", (V, M, V)),
        ("addr", (M, V, V)),
        ("bmm", (B, B)),
        ("addbmm baddbmm", (M, B, B)),
        ("bilinear", (M, M, B)),
        ("conv_tbc", (B, B, V)),
        ("chain_matmul linalg_multi_dot", ([M, M, M],)),
        ("einsum", ("ij,jk->ik", [M, M])),
        ("tensordot", (M, M, [1], [0])),
        ("scaled_dot_product_attention", (B, B, B)),
        ("poisson_nll_loss", (M, M, True, False, 1e-8, 1)),
        ("multi_margin_loss nll_loss", (M, i(3))),
        ("multilabel_margin_loss", (M, i(3, 3))),
        ("nll_loss2d", (IMAGE[2], i(2, 3, 3))),
        ("layer_norm", (M, [3], V, V)),
        ("native_layer_norm", (M, [3], V, V, 1e-5)),
        ("rms_norm", (M, [3], V)),
        ("group_norm", (B, 1, V, V)),
        ("grid_sampler", (IMAGE[3], f(2, 3, 3, 3, 3), 0, 0, False)),
        ("index_put", (M, [i(3)], M)),
        ("scatter_add", (M, 0, i(3, 3), M)),
        ("rnn_relu_cell rnn_tanh_cell", (M, M, M, M)),
        ("gru_cell", (M, M, f(9, 3), f(9, 3))),
        ("lstm_cell", (M, [M, M], f(12, 3), f(12, 3))),
        ("conv1d conv_transpose1d", (IMAGE[1], IMAGE[1])),
        ("conv2d conv_transpose2d.input", (IMAGE[2], IMAGE[2])),
        ("conv3d conv_transpose3d.input", (IMAGE[3], IMAGE[3])),
        ("convolution", CONVOLUTION),
        ("_convolution", (*CONVOLUTION, False, False, False, False)),
        ("_convolution.deprecated", (*CONVOLUTION, False, False, False)),
        *((f"upsample_nearest{n}d _upsample_nearest_exact{n}d", (IMAGE[n], [4] * n)) for n in IMAGE),
        ("upsample_linear1d", (IMAGE[1], [4], False)),
        ("upsample_bicubic2d upsample_bilinear2d", (IMAGE[2], [4, 4], False)),
        ("_upsample_bicubic2d_aa _upsample_bilinear2d_aa", (IMAGE[2], [4, 4], False)),
        ("upsample_trilinear3d", (IMAGE[3], [4, 4, 4], False)),
    ]
    for name in names.split()
}


class FusedCells(TorchDispatchMode):
    """Fake tensors cannot run the kernels that CUDA's RNN cells end in. Their results are like the hidden state."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("_thnn_fused"):
            return tuple(torch.empty_like(args[2]) for _ in func._schema.returns)
        return func(*args, **kwargs or {})


def ops_with_cuda_autocast():
    return {
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    }


def outcome(name, first, rest):
    dtypes = itertools.chain([first], itertools.repeat(rest))

    def make(value):
        if not isinstance(value, Operand):
            return value
        return torch.ones(value.shape, dtype=value.dtype or next(dtypes), device="cuda")

    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    try:
        return [result.dtype for result in tree_leaves(op(*tree_map(make, SAMPLES[name])))]
    except RuntimeError as error:
        return str(error).splitlines()[0]


def outcomes(names, half):
    other_half = torch.float16 if half == torch.bfloat16 else torch.bfloat16
    operands = [*itertools.product([half, torch.float32], repeat=2), (other_half, other_half), (torch.float64,) * 2]
    before = torch.get_autocast_dtype("cuda")
    # `torch.autocast` would turn itself off where there is no GPU.
    torch.set_autocast_dtype("cuda", half)
    torch.set_autocast_enabled("cuda", True)
    try:
        return {(name, *dtypes): outcome(name, *dtypes) for name in names for dtypes in operands}
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def test_every_op_with_a_cuda_autocast_kernel_has_a_sample():
    assert ops_with_cuda_autocast() - NO_CPU_KERNEL - SAMPLES.keys() == set()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_result_dtypes_are_those_of_cuda_autocast(on_t4, half):
    names = sorted(ops_with_cuda_autocast() - NO_CPU_KERNEL)
    with FakeTensorMode(), FusedCells():
        real = outcomes(names, half)
    emulated = on_t4(outcomes, names=names, half=half)
    assert {case: (real[case], emulated[case]) for case in real if real[case] != emulated[case]} == {}
    refused = {name for (name, first, _), result in real.items() if first == half and isinstance(result, str)}
    assert refused == {"binary_cross_entropy"}
