import pytest
import torch

from ampdoctor.probe.emulate.deepspeed import _CpuAdam, _FusedAdam


@pytest.mark.parametrize("reference", [torch.optim.Adam, torch.optim.AdamW])
def test_the_stand_ins_update_as_torch_does(reference):
    torch.manual_seed(0)
    weight = torch.randn(32, requires_grad=True)
    optimizer = reference([weight], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    fused, offloaded = ([weight.detach().clone(), torch.zeros(32), torch.zeros(32)] for _ in range(2))
    decoupled = reference is torch.optim.AdamW
    on_cpu = _CpuAdam()
    on_cpu.create_adam(7, 0.1, 0.8, 0.9, 1e-3, 0.2, decoupled, False)
    for step in (1, 2, 3):
        weight.grad = torch.randn(32)
        lists = [[tensor] for tensor in (weight.grad, *fused)]
        _FusedAdam().multi_tensor_adam(2048, None, lists, 0.1, 0.8, 0.9, 1e-3, step, decoupled, True, 0.2)
        on_cpu.adam_update(7, step, 0.1, 0.8, 0.9, 1e-3, 0.2, True, offloaded[0], weight.grad, *offloaded[1:])
        optimizer.step()
    torch.testing.assert_close([fused[0], offloaded[0]], [weight.detach()] * 2)
