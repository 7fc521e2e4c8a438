"""The request shapes of stock routers that send both legs at once, as read in their source."""

import uuid


def vllm_router_id(unique=None):
    return f"___prefill_addr_10.0.0.1:8100___decode_addr_10.0.0.2:8200_{unique or uuid.uuid4().hex}"


def as_vllm_router_passes_on(ticket, request_id):
    """What 0.1.17 makes of a ticket that says `push`, for any later request."""
    kept = {key: ticket[key] for key in ("remote_engine_id", "remote_host", "remote_port", "tp_size")}
    return kept | {"do_remote_prefill": True, "do_remote_decode": False, "remote_request_id": request_id}


def llm_d_legs(request_id, port):
    """The `kv_transfer_params` of the sidecar's `--kv-connector offloading`, for P and for D."""
    source = {"kv_request_id": request_id, "remote_host": "127.0.0.1", "remote_port": port}
    return {"remote_decoder": {"kv_request_id": request_id}}, {"remote_prefiller": source}
