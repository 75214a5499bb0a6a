import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.emulated("t4")


def test_cuda_autocast_defaults_to_fp16_and_widens_reductions():
    with torch.autocast("cuda"):
        out = nn.Linear(4, 4).cuda()(torch.full((2, 4), 300.0, device="cuda"))
        assert out.dtype == torch.float16
        assert out.pow(2).sum().isfinite()
        assert out.sum(dtype=torch.float16).dtype == torch.float16
        assert torch.norm(out).dtype == out.norm(dim=1).dtype == torch.float32


def test_each_autocast_acts_only_on_its_own_device():
    host, gpu = torch.ones(2, 2), torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"):
        assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.float32, torch.float16)
    with torch.autocast("cpu"):
        assert ((host @ host).dtype, (gpu @ gpu).dtype) == (torch.bfloat16, torch.float32)
    with torch.autocast("cuda"), torch.autocast("cpu", enabled=False):
        assert (gpu @ gpu).dtype == torch.float16
    with torch.autocast("cuda"), torch.autocast((gpu * 2).device.type, enabled=False):
        assert (gpu @ gpu).dtype == torch.float32


def cache_behaviour(device, cache_enabled):
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device, dtype=torch.bfloat16, cache_enabled=cache_enabled):
        with torch.no_grad():
            before = weight @ weight
            weight += 1
        inside = weight @ weight
    with torch.autocast(device, dtype=torch.bfloat16):
        later = weight @ weight
    return before.tolist(), inside.tolist(), inside.requires_grad, later.tolist()


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_the_weight_cache_is_that_of_torch(cache_enabled):
    before, inside, *_ = emulated = cache_behaviour("cuda", cache_enabled)
    assert emulated == cache_behaviour("cpu", cache_enabled)
    assert (before == inside) == cache_enabled


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_runs_under_the_same_autocast_and_dropout(reentrant):
    net = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(), nn.Linear(8, 8)).cuda()
    x = torch.randn(4, 8, device="cuda", requires_grad=True)

    def block(x):
        return net(x) + torch.ones(8, device=x.device)

    grads = []
    for forward in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x.grad = None
        with torch.autocast("cuda"):
            loss = forward(x).square().mean()
        loss.backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def test_custom_fwd_and_bwd_see_the_gpu():
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append(x.dtype)
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            seen.append(grad.device.type)
            return grad + torch.zeros(2, device="cuda")

    with torch.autocast("cuda"):
        Square.apply(torch.ones(2, 2, dtype=torch.float16, device=0, requires_grad=True)).sum().backward()
    assert seen == [torch.float32, "cuda"]


def test_autocast_holds_on_another_thread():
    seen = []

    def work():
        with torch.autocast("cuda"):
            seen.append(nn.Linear(2, 2).to(0)(torch.ones(2).cuda()).dtype)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [torch.float16]


@pytest.mark.parametrize("fused", [True, False])
def test_the_scaler_is_live_and_skips_an_overflow(fused):
    net = nn.Linear(4, 1).cuda()
    optimizer, scaler = torch.optim.AdamW(net.parameters(), fused=fused), torch.amp.GradScaler()
    moved = []
    for size in (1e4, 1e-2):
        before = net.weight.detach().clone()
        with torch.autocast("cuda"):
            loss = net(torch.ones(4, device="cuda")).float().sum() * size
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, net.weight))
    assert (moved, scaler.get_scale()) == ([False, True], 32768)
