"""The children of a MultiConnector."""

from nixl_connector.testing.harness.options import CONNECTORS

OFFLOAD = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "cpu_bytes_to_use": 10**8,
        "spec_name": "HostSpec",
        "spec_module_path": "tests.support.offload",
    },
}


def children(order, **extra):
    ours = {**CONNECTORS["ours"], "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    ours["kv_connector_extra_config"] = {"staging_bytes": "4MiB", **extra}
    return {"connectors": {"ours-first": [ours, OFFLOAD], "offload-first": [OFFLOAD, ours]}[order]}
