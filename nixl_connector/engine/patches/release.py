"""Which release of vLLM this is, as far as its version string tells."""

import re

import vllm

from nixl_connector.errors import SetupError
from nixl_connector.log import log

OLDEST, NEWEST = (0, 31), (0, 35)
_SUPPORTED = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def is_tested() -> bool:
    """Whether this is a supported release. A nightly or a candidate is not: 0.35.1.dev12 leads to 0.36."""
    found = re.fullmatch(r"(\d+)\.(\d+)(\.\d+)*(\.post\d+)?(\+.*)?", vllm.__version__)
    return found is not None and OLDEST <= (int(found[1]), int(found[2])) <= NEWEST


def predates(major: int, minor: int) -> bool:
    """Whether this vLLM is known to be older than that release, and so may lack what the release brought."""
    found = re.match(r"(\d+)\.(\d+)(\.0(?=a|b|rc|\.dev))?", vllm.__version__)
    if found is None or (release := (int(found[1]), int(found[2]))) <= (0, 1):  # Built without git's tags.
        return False
    is_on_its_way = found[3] is not None
    return release < (major, minor) or (release == (major, minor) and is_on_its_way)


def warn_if_untested() -> None:
    if not is_tested():
        log.warning(
            "vLLM %s has not been tested with this nixl-connector, which supports the releases of %s. The "
            "patches that only serve speed are left off, so the engine polls while it holds or awaits KV. "
            "Use a supported vLLM, or a newer nixl-connector.",
            vllm.__version__,
            _SUPPORTED,
        )


def unsupported(problem: str) -> SetupError:
    return SetupError(
        f"{problem}. This is vLLM {vllm.__version__}. Use an unmodified release of {_SUPPORTED}, "
        "or a newer nixl-connector."
    )
