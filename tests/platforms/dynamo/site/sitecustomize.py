"""Lets PyPI's torchvision, which is built for CUDA, import beside a CPU build of torch.

Its compiled operators do not load there, and only this module insists on them. Images need none of them.
"""

import sys
from types import ModuleType

sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
