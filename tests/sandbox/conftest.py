import contextlib
import textwrap

import pytest

from rl_train_slime.sandbox import Limits, Sandbox
from rl_train_slime.sandbox.probe import RUN_SOURCE


@pytest.fixture(scope="module")
def run():
    """Runs source in the real sandbox. Jobs with the same limits share a server."""
    with contextlib.ExitStack() as stack:
        sandboxes = {}

        def run_source(source, **settings):
            limits = Limits(**settings)
            if limits not in sandboxes:
                sandboxes[limits] = stack.enter_context(contextlib.closing(Sandbox(RUN_SOURCE, limits)))
            return sandboxes[limits].run(textwrap.dedent(source))

        yield run_source
