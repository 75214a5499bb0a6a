import pytest

from ampdoctor.model.plan import Plan
from ampdoctor.probe.visit import Visit


class Left(BaseException):
    pass


@pytest.fixture
def probed():
    """Runs a function under the probe in this process, until the probe stops or the function ends."""

    def run(function, **plan):
        def on_leaving(trace):
            raise Left(trace)

        visit = Visit(Plan(script=function.__code__.co_filename, **plan), on_leaving)
        try:
            function()
        except Left as left:
            return left.args[0]
        except Exception as error:
            return visit.leave(error)
        return visit.leave()

    return run
