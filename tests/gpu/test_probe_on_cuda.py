CAREFUL = """
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    assert not torch.cuda.is_initialized()
    model.cuda()
    while True:
        batch = torch.randn(8, 16, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        with torch.autocast("cuda"):
            loss = model(batch).float().square().mean()
        torch.cuda.set_sync_debug_mode("default")
        loss.backward()
        optimizer.step()
"""
SINGULAR = """
    import torch
    from torch import nn

    model = nn.Linear(16, 16).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()
    while True:
        with torch.autocast("cuda"):
            hidden = model(torch.randn(8, 16, device="cuda"))
            distance = (hidden - hidden).sqrt()
            loss = distance.float().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""


def test_cuda_is_not_started_early_and_no_op_waits_for_it(project, check_json):
    code, report = check_json(project(CAREFUL), "--device", "cuda")
    assert (code, report["run"]["device"]) == (0, "cuda"), report["reason"]


def test_an_op_on_the_backward_thread_is_traced_to_its_line(project, check_json):
    _, report = check_json(project(SINGULAR), "--device", "cuda", "--no-verify")
    finding = report["findings"][0]
    assert (finding["rule"], ".sqrt()" in finding["locations"][0]["code"]) == ("loss-scale-collapse", True)
