"""A stand-in for a GPU, on which vLLM's official wheels serve unedited.

It is a platform plugin. vLLM's GPU model runner runs on the CPU, with its Triton kernels under Triton's
interpreter. Streams, CUDA graphs and FlashAttention are beyond it.

The folder above is put on PYTHONPATH and never installed, or this would take over every vLLM in sight.
"""

import os


def register():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM turns Triton off, for want of a driver.
    return "stand_in_gpu.platform.StandInPlatform"
