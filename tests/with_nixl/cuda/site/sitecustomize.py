"""Python runs this at start-up in every process that has `driver.environment`."""

import os
import traceback

try:
    from tests.with_nixl.cuda import stand_in

    stand_in.install()
except BaseException:  # Python would report it and go on, perhaps on a real driver.
    traceback.print_exc()
    os._exit(1)
