import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.emulated("t4")
ampere = pytest.mark.emulated("a100", "shrink", "random")


def half(*shape, dtype=torch.float16, device="cuda"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def single(*shape, device="cuda"):
    return half(*shape, dtype=torch.float32, device=device)


def unscale_bf16(device):
    weight, scaler = half(2, dtype=torch.bfloat16, device=device), torch.amp.GradScaler(device)
    scaler.scale(weight.float().sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


ONLY_CUDA_REFUSES = {
    "unscale_cuda\" not implemented for 'BFloat16'": unscale_bf16,
    "type Half but found Float": lambda d: nn.LayerNorm(4, device=d)(half(2, 4, device=d)),
    "type BFloat16 but found Float": lambda d: nn.GroupNorm(2, 4).to(d)(half(2, 4, dtype=torch.bfloat16, device=d)),
    "angle_cuda": lambda d: half(2, device=d).angle(),
    "invalid dtype for bias": lambda d: F.scaled_dot_product_attention(
        *[half(1, 1, 4, 8, device=d)] * 3, torch.zeros(4, 4, device=d)
    ),
}
CUDA_WORDS = {
    "mat1 and mat2 to have the same dtype, but got: c10::Half != float": lambda: half(2, 2) @ single(2, 2),
    "mat1 and mat2 must have the same dtype": lambda: nn.Linear(2, 2).cuda()(half(2, 2)),
    r"\(torch.cuda.FloatTensor\) and weight type \(torch.cuda.Half": lambda: F.conv1d(single(1, 1, 2), half(1, 1, 2)),
    r"powers of two .* size of\[6\]": lambda: torch.fft.rfft(half(4, 6)),
    r"powers of two .* size of\[4, 6\]": lambda: torch.fft.fft2(half(4, 6)),
    r"powers of two .* size of\[12\]": lambda: torch.stft(half(64), 12, window=half(12), return_complex=True),
    "ctc_loss_cuda": lambda: F.ctc_loss(half(5, 1, 3), torch.ones(1, 2).long(), [5], [2]),
}
ONLY_CUDA_ACCEPTS = {
    "avg_pool3d": lambda x: F.avg_pool3d(x[None], 2),
    "antialias": lambda x: F.interpolate(x, 2, mode="bilinear", antialias=True),
    "multi_margin": lambda x: F.multi_margin_loss(x[0, 0], torch.zeros(4, device="cuda").long()),
    "multilabel": lambda x: F.multilabel_margin_loss(x[0, 0], torch.zeros(4, 4, device="cuda").long()),
    "polygamma": lambda x: torch.polygamma(2, x.abs() + 1),
    "round": lambda x: x.round(decimals=1),
    "rrelu": lambda x: F.rrelu(x, 0.25, 0.25, training=True),
    "rfft": lambda x: torch.view_as_real(torch.fft.rfft(x)),
    "magnitude": lambda x: torch.fft.rfft(x).abs(),
    "irfft2": lambda x: torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho")),
}


@pytest.mark.parametrize("message", ONLY_CUDA_REFUSES)
def test_a_refusal_holds_on_the_gpu_and_not_on_the_host(message):
    ONLY_CUDA_REFUSES[message]("cpu")
    with pytest.raises(RuntimeError, match=message):
        ONLY_CUDA_REFUSES[message]("cuda")


@pytest.mark.parametrize("message", CUDA_WORDS)
def test_errors_are_in_cudas_words(message):
    with pytest.raises(RuntimeError, match=message):
        CUDA_WORDS[message]()


@pytest.mark.parametrize("name", ONLY_CUDA_ACCEPTS)
def test_half_kernels_that_the_cpu_lacks_give_the_fp32_result(name):
    torch.manual_seed(0)
    x = half(2, 2, 4, 4)
    wide = x.detach().float().requires_grad_()
    out, expected = ONLY_CUDA_ACCEPTS[name](x), ONLY_CUDA_ACCEPTS[name](wide)
    (out.sum() + expected.sum()).backward()
    torch.testing.assert_close((out, x.grad), (expected.half(), wide.grad.half()), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_products_are_fp32_products_rounded_once(dtype):
    for product, shapes in [
        (F.linear, [(5, 64), (7, 64), (7,)]),
        (torch.matmul, [(2, 5, 64), (2, 64, 3)]),
        (F.conv2d, [(2, 4, 6, 6), (3, 4, 3, 3)]),
        (F.scaled_dot_product_attention, [(1, 2, 5, 8)] * 3),
    ]:
        operands = [half(*shape, dtype=dtype) for shape in shapes]
        wide = [operand.detach().float().requires_grad_() for operand in operands]
        out, expected = product(*operands), product(*wide)
        (out.sum() + expected.sum()).backward()
        assert torch.equal(out, expected.to(dtype))
        torch.testing.assert_close(operands[0].grad, wide[0].grad.to(dtype), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("transposed", [True, False])
def test_a_product_with_a_large_weight_is_the_same_product(transposed):
    x, weight = half(3, 2100).detach(), torch.randn(2100, 2100, device="cuda").half()
    weight = weight.T if transposed else weight
    torch.testing.assert_close(x @ weight, (x.float() @ weight.float()).half(), atol=1e-3, rtol=1e-3)


def test_a_half_product_overflows_unless_fp32_is_asked_for():
    big = torch.full((2, 2), 300.0, dtype=torch.float16, device="cuda")
    assert (big @ big).isinf().all()
    total = torch.mm(big, big, out_dtype=torch.float32)
    torch.addmm(total, big, big, out_dtype=torch.float32, out=total)
    assert total.unique().tolist() == [360_000]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_run_in_half_under_autocast(kind):
    net, x = getattr(nn, kind)(4, 4, num_layers=2).cuda(), single(3, 2, 4)
    with torch.autocast("cuda"):
        out = net(x)[0]
        packed = net(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0]
    out.sum().backward()
    assert (out.dtype, packed.data.dtype, net.weight_hh_l0.grad.dtype) == (torch.float16, torch.float16, torch.float32)
    torch.testing.assert_close(out.float(), net(x)[0], atol=0.01, rtol=0.01)


def test_a_dispatch_mode_sees_the_half_operands_and_the_refusal():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func.__name__, args[0].dtype))
            return func(*args, **kwargs or {})

    x, weight = half(2, 2), single(2)
    with Watch(), pytest.raises(RuntimeError, match="expected scalar type Half"):
        F.layer_norm(x @ x, [2], weight)
    assert seen == [("mm.default", torch.float16), ("native_layer_norm.default", torch.float16)]


def attends(backend, dtype):
    try:
        with sdpa_kernel(backend):
            F.scaled_dot_product_attention(*[half(1, 2, 4, 8, dtype=dtype)] * 3, dropout_p=0.1).sum().backward()
    except RuntimeError as error:
        assert "No available kernel" in str(error)
        return False
    return True


def test_a_t4_has_no_flash_attention_and_no_fused_bf16_attention():
    assert not attends(SDPBackend.FLASH_ATTENTION, torch.float16)
    assert not attends(SDPBackend.EFFICIENT_ATTENTION, torch.bfloat16)
    assert attends(SDPBackend.EFFICIENT_ATTENTION, torch.float16)


@ampere
def test_an_a100_has_flash_attention_for_half_only():
    assert attends(SDPBackend.FLASH_ATTENTION, torch.bfloat16)
    assert not attends(SDPBackend.FLASH_ATTENTION, torch.float32)
