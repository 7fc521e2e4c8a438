"""What Mamba2's prefix caching needs and its CPU kernel lacks."""

from itertools import pairwise

import torch


def return_checkpoints():
    """The GPU's scan can return the state after each chunk. The CPU's gives the last, so it runs by chunk."""
    from vllm.model_executor.layers.mamba.ops import ssd_combined

    def by_chunk(x, dt, A, B, C, chunk_size, out, **options):
        if not options.get("return_intermediate_states"):
            return scan(x, dt, A, B, C, chunk_size, out, **options)
        request_starts, initial, states = options["cu_seqlens"].tolist(), options["initial_states"], []
        for start, end in pairwise(options["cu_chunk_seqlens"].tolist()):
            if start in request_starts:
                state = None if initial is None else initial[request_starts.index(start)][None]
            else:
                state = states[-1]
            chunk = slice(start, end)
            alone = options | {"cu_seqlens": torch.tensor([0, end - start]), "initial_states": state}
            states.append(scan(x[chunk], dt[chunk], A, B[chunk], C[chunk], chunk_size, out[chunk], **alone))
        return torch.cat(states)

    scan, ssd_combined._mamba_chunk_scan_combined_fwd = ssd_combined._mamba_chunk_scan_combined_fwd, by_chunk
