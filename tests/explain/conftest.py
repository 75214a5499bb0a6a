from pathlib import Path

PASTES = sorted((Path(__file__).parents[2] / "fixtures").glob("*/pastes/*.txt"))


def pytest_generate_tests(metafunc):
    """A test that takes `paste` runs on each file in `fixtures/*/pastes`."""
    if "paste" in metafunc.fixturenames:
        metafunc.parametrize("paste", PASTES, ids=[f"{path.parts[-3]}/{path.stem}" for path in PASTES])
