"""Runs `nixl-connector doctor` in this process."""

import contextlib
import io
import json
from collections import defaultdict
from unittest import mock

from nixl_connector.cli import main
from nixl_connector.tools.doctor.links import Links


def doctor(*words):
    """The text of its findings, by check and status. It skips the trial writes on this host."""
    with (
        mock.patch.object(Links, "check_this_host", lambda _: ()),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        status = main(["doctor", "--json", *map(str, words)])
    report, found = json.loads(out.getvalue()), defaultdict(str)
    assert report["healthy"] == (status == 0)
    for finding in report["findings"]:
        found[finding["check"], finding["status"]] += f"{finding['message']} {finding['remedy']}\n"
    return dict(found)
