import importlib.util

import pytest


@pytest.mark.parametrize("tracker", ["wandb", "mlflow", "comet_ml", "neptune", "clearml", "trackio"])
def test_a_real_tracker_starts_no_run(world, server, tracker):
    if importlib.util.find_spec(tracker) is None:
        pytest.skip(f"{tracker} is not installed")
    assert world.harmless(world.add_script("trackers.py"), tracker, **server.variables).splitlines()[-1] == "0.1"
    assert server.requests == []
    assert world.notices() == [f"{tracker.removesuffix('_ml')} was switched off, so no run was started"]
