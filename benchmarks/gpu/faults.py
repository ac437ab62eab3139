"""The cases that look for faults: ``moe-torch check``, and the tests."""

import contextlib
import io
import os

import pytest


def check(flags, say):
    from moe_torch.cli import main

    with contextlib.redirect_stdout(output := io.StringIO()):
        status = main(["check", *flags])
    say(f"```\n{output.getvalue()}```")
    if status:
        raise RuntimeError(f"moe-torch check ended with status {status}")


class _Share:
    """Runs every ``parts``-th test, and reports a failure at once, as the next test may hang."""

    def __init__(self, part, parts, say):
        self.part, self.parts, self.say, self.passed = part, parts, say, 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.part :: self.parts]

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.say(f"`{report.nodeid}` failed:\n\n```\n{report.longreprtext[-2000:]}\n```")
        self.passed += report.passed and report.when == "call"


def tests(arguments, part, parts, say):
    os.environ["MOE_TORCH_TUNE"] = "0"  # Other processes share the GPU.
    share = _Share(part, parts, say)
    with contextlib.redirect_stdout(io.StringIO()):
        status = pytest.main(["--tb=short", "-p", "no:cacheprovider", *arguments], [share])
    say(f"{share.passed} tests passed.")
    if status or not share.passed:
        raise RuntimeError(f"pytest ended with {status!r}")
