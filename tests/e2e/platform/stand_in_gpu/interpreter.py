"""Fits Triton's interpreter to serving: one of its faults is mended, and its fixed costs are cut."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.runtime import interpreter


def adapt():
    _cast_masks()
    _patch_the_language_once()
    _work_in_place()
    _look_up_dtypes_once()
    _widen_tiles()
    # It would work out each integer operation again in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _cast_masks():
    """The interpreter turns `vector_mask & scalar_comparison` into integers, and then refuses that mask."""
    memory = interpreter._interpreter
    load, store = memory.load, memory.store
    memory.load = lambda pointers, mask, *rest: load(pointers, mask.astype(bool), *rest)
    memory.store = lambda pointers, values, mask: store(pointers, values, mask.astype(bool))


def _patch_the_language_once():
    """The interpreter swaps all of `triton.language` for each call and back. Nothing is compiled here."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)


def _work_in_place():
    """The interpreter copies each argument to the host and back, but here they are on the host already."""
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def _look_up_dtypes_once():
    """The interpreter builds its table of numpy's types anew for each operation."""
    look_up = cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: look_up(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def _widen_tiles():
    """The interpreter pays for each tile, so the kernels that sweep a vocabulary or a page take it as one."""
    from vllm.v1.worker import utils
    from vllm.v1.worker.gpu.sample import gumbel, logprob

    def sampling(grid, arguments, tile):
        arguments["local_max_ptr"].fill_(-torch.inf)  # The results of the tiles that no longer run.
        return (grid[0], 1), arguments["vocab_size"]

    _widen(gumbel._gumbel_sample_kernel, sampling)
    _widen(logprob._topk_log_softmax_kernel, lambda grid, arguments, tile: (grid, arguments["vocab_size"]))
    _widen(utils._zero_kv_blocks_kernel, lambda grid, arguments, tile: ((*grid[:2], 1), grid[2] * tile))


def _widen(kernel, one_tile):
    """`one_tile` gives the grid and the size of a tile that covers all."""

    def run(*args, grid, **kwargs):
        grid, size = one_tile(grid, dict(zip(kernel.arg_names, args, strict=False)), kwargs["BLOCK_SIZE"])
        return original(*args, grid=grid, **kwargs | {"BLOCK_SIZE": 1 << (size - 1).bit_length()})

    original, kernel.run = kernel.run, run
