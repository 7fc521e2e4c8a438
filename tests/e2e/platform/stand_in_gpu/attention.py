"""TRITON_ATTN's two kernels in torch, which is far quicker than interpreting them.

Both work through vLLM's own views of the cache, shaped [block, token, head, size], and so keep its layout.
"""

import torch

_UNSUPPORTED = (
    "alibi_slopes",
    "sinks",
    "output_scale",
    "mm_prefix_range",
    "rswa_prefix_lens",
    "k_scale_cache",
)


def replace_triton_kernels():
    from vllm.v1.attention.backends import triton_attn

    triton_attn.unified_attention, triton_attn.triton_reshape_and_cache_flash = attend, store


def store(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
    rows = (slots >= 0).nonzero()[:, 0]
    where = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if cache.element_size() == 1:  # Torch cannot index fp8.
            cache.view(torch.uint8)[where] = (new[rows] / scale).to(cache.dtype).view(torch.uint8)
        else:
            cache[where] = new[rows].to(cache.dtype)


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, window_size, block_table, **options):
    unsupported = [name for name in _UNSUPPORTED if options.get(name) is not None]
    assert options["causal"] is True and not options["softcap"] and not unsupported, unsupported
    starts, block_tokens = cu_seqlens_q.tolist(), k.shape[1]
    for start, end, length, table in zip(starts, starts[1:], seqused_k.tolist(), block_table, strict=False):
        if start == end or not length:
            continue
        position = torch.arange(length - (end - start), length)[:, None]
        reach = window_size[0] if window_size[0] >= 0 else length
        seen = torch.arange(max(0, int(position[0]) - reach), length)
        where = table[seen // block_tokens].long(), seen % block_tokens
        keys, values = _read(k, where, options["k_descale"]), _read(v, where, options["v_descale"])
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(tensor.transpose(0, 1)[None] for tensor in (q[start:end].float(), keys, values)),
            attn_mask=(seen <= position) & (seen >= position - reach),
            scale=options["softmax_scale"],
            enable_gqa=True,
        )[0].transpose(0, 1)


def _read(cache, where, scale):
    if cache.element_size() > 1:
        return cache[where].float()
    return cache.view(torch.uint8)[where].view(cache.dtype).float() * scale.flatten()[0]
