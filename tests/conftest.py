"""With --complete, a run that passes has run everything, real engines included."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--complete", action="store_true", help="fail if any test is skipped or no real engine is tested"
    )


def pytest_configure(config):
    if config.getoption("--complete"):
        config.pluginmanager.register(Completeness())


class Completeness:
    def __init__(self):
        self.left_out = []
        self.engine_tests_passed = 0

    def pytest_itemcollected(self, item):
        if item.get_closest_marker("engines"):
            item.user_properties.append(("engines", True))

    def pytest_deselected(self, items):
        self.left_out += [item.nodeid for item in items]

    def pytest_collectreport(self, report):
        if report.skipped:
            self.left_out.append(report.nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped:  # An expected failure counts as one too.
            self.left_out.append(report.nodeid)
        if report.when == "call" and report.passed and "engines" in dict(report.user_properties):
            self.engine_tests_passed += 1

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        """Under xdist only the workers collect, and so only they know what was deselected."""
        self.left_out += getattr(node, "workeroutput", {}).get("left_out", [])

    def gaps(self):
        gaps = [f"did not run: {name}" for name in dict.fromkeys(self.left_out)]
        return gaps if self.engine_tests_passed else [*gaps, "no test of real engines passed"]

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["left_out"] = self.left_out
        elif self.gaps() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for gap in self.gaps():
            terminalreporter.line(f"INCOMPLETE: {gap}", red=True)
