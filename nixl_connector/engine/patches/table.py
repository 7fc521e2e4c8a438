"""Every place where we go past vLLM's connector interface. docs/internals/patches.md has the same table."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal


@dataclass(frozen=True)
class Row:
    targets: str  # Each as Class.member, with commas between.
    purpose: str  # Completes "The connector does this in order to ...".
    remedy: str  # What vLLM would need for the patch to go.
    versions: str = "all"  # Where it applies. The code goes by what vLLM has, and a test compares the two.
    # A missing target stops start-up if "required", is warned of if for "speed", and is normal if "optional".
    need: Literal["required", "speed", "optional"] = "required"


class Finds(Row):
    """Looks up the call stack for an object, since vLLM gives a connector no reference to its owners."""


class Wraps(Row):
    """Replaces a method by a wrapper that calls it."""


class Uses(Row):
    """Reads or writes vLLM's own state."""


class Patch(Enum):
    FIND_SCHEDULER = Finds(
        "Scheduler.kv_cache_manager, Scheduler.encoder_cache_manager",
        "reach the scheduler for the other patches",
        "the hooks that those need",
    )
    FIND_CORE = Finds(
        "EngineCore.model_executor",
        "notice a weight update or a sleep",
        "the hooks that those need",
    )
    FIND_MULTI_CONNECTOR = Finds(
        "MultiConnector.sub_connectors, MultiConnector._kv_transfer_config",
        "refuse a second prefill/decode connector, and leave llm-d's keys to a P2P tier",
        "telling a connector what else its MultiConnector holds",
        need="optional",
    )
    FIND_CONFIG = Finds(
        "VllmConfig.kv_transfer_config",
        "refuse a bad configuration before the weights load, and have Ray pass the secret on",
        "a class method that is given the configuration to check",
        need="optional",
    )
    FIND_WORKER = Finds(
        "Worker.init_snapshot",
        "keep memory for staging out of an extensible cache",
        "a class method that says how much device memory the connector will take",
        versions="from 0.34",
        need="optional",
    )

    # Resets, weight updates and sleep.
    RESET = Wraps(
        "Scheduler.reset_prefix_cache",
        "give up holds and loads first, as their blocks would make the reset fail",
        "a hook before a reset, and one after it with the result",
    )
    RESET_PAST_BUSY_BLOCKS = Wraps(
        "BlockPool.get_num_free_blocks",
        "let a reset succeed while a peer or a step in flight may still write some blocks",
        "a reset that only drops the hashes of such blocks",
    )
    WEIGHT_UPDATES = Wraps(
        "EngineCore.collective_rpc, EngineCore.set_weight_version, EngineCore.*weight*",
        "learn that the weights change, and find a cache that the update has registered anew",
        "hooks at the start and the end of an update, and a new handshake after each registration",
    )
    ADAPTERS = Wraps(
        "EngineCore.add_lora, EngineCore.remove_lora",
        "learn that an adapter's weights change",
        "a hook for the loading of an adapter",
    )
    EVICT_OLD_KV = Uses(
        "BlockPool.evict_blocks, Request.cache_salt, Request.block_hashes",
        "keep KV of old weights from being a prefix hit",
        "a prefix cache that is keyed by the weights' version",
    )
    MUTE_SIBLINGS = Wraps(
        "KVConnectorBase_V1.get_num_new_matched_tokens",
        "pass over the hits of other connectors in a MultiConnector while they may be of old weights",
        "resetting every connector at an update",
    )
    SLEEP = Wraps(
        "Executor.sleep, Executor.discard",
        "wait for writes in flight before the cache is unmapped, and up to 0.32 unregister it",
        "a scheduler-side hook before a sleep, which may refuse it",
    )
    WAKE_UP = Wraps(
        "Executor.wake_up",
        "register the cache again after a sleep",
        "0.33, which calls `restore_kv_caches`",
        versions="up to 0.32",
    )

    # Hand-offs.
    ARRIVALS = Wraps(
        "EngineCore.preprocess_add_request",
        "hear of a request that arrives during a long step, and whether its router chose the DP rank",
        "a hook on its input thread",
        need="speed",  # But it only listens, and so is installed on an untested vLLM too.
    )
    REJECTIONS = Wraps(
        "GenerateBaseServing._with_kv_transfer_rejection_cleanup",
        "tell a decode engine at once that its prefill leg was refused",
        "notifying the connector of a refused prefill leg, as it does of a decode leg",
        need="speed",  # But it only listens, and so is installed on an untested vLLM too.
    )
    CACHED_TOKENS = Uses(
        "Request.prefill_stats",
        "report the prefill engine's cache hit as `cached_tokens` where the ticket does not carry it",
        "a load result that can carry that number",
    )
    PIN = Uses(
        "BlockPool.touch, BlockPool.free_blocks",
        "keep blocks for a peer, apart from the life of their request",
        "calls by which a connector pins and unpins blocks",
    )
    READ_PREFIX_CACHE = Uses(
        "KVCacheBlock.block_hash, BlockPool.hash_block_size, Request.block_hashes",
        "serve cached blocks to peers, and know that none was reused meanwhile, for `share_prefixes`",
        "a look-up of computed blocks that any thread may make, and a count of each block's reuse",
    )
    RECOMPUTE = Uses(
        "Scheduler.failed_recving_kv_req_ids, Request.num_computed_tokens, KVCacheManager.free",
        "recompute a load that a reset or an update has voided, under either failure policy",
        "a load result that asks for recomputing",
    )
    FAIL_REQUEST = Uses(
        "Scheduler.encoder_cache_mismatch_reqs",
        "fail a request that came without its media, under either failure policy",
        "a way for `on_new_request` to reject a request",
    )
    IDENTIFY_MADE_UP_MEDIA = Uses(
        "Request.mm_features, Request.block_hashes",
        "know an image by the prefill engine's identifier where Dynamo has replaced it by a constant",
        "Dynamo sending that identifier, with metadata alone",
    )
    SHORTEN_PROMPT = Uses(
        "Request.prompt_token_ids, Request._all_token_ids, Request._prompt_embeds_per_block_hashes",
        "stop a prefill at the token whose recurrent state the target needs",
        "a way for `on_new_request` to say where a prefill stops",
    )
    SAMPLE_NEXT_TOKEN = Uses(
        "Request.sampling_params, Request.structured_output_request",
        "give a drafter the token that really follows a shortened prompt",
        "the same, with the rest of the prompt still shown to the drafter",
    )
    FREE_UNREAD_BLOCKS = Uses(
        "KVCacheCoordinator.single_type_managers, SingleTypeKVCacheManager.remove_skipped_blocks",
        "keep unfilled blocks behind a DFlash drafter's window out of the prefix cache",
        "allocating no such blocks for a load",
        versions="from 0.35",
    )
    PUBLISH_EVENTS = Uses(
        "BlockPool.kv_event_queue",
        "have an idle engine take the step that publishes a reset",
        "publishing KV events at a reset",
    )
    STATS_CLASS = Wraps(
        "KVConnectorFactory.get_connector_class_by_name",
        "have MultiConnector read our stats with our class, and not the built-in one of the same name",
        "a MultiConnector that heeds `kv_connector_module_path` there",
    )

    # Speed. These are left off on a vLLM that is not a tested release.
    WAKE_ENGINE = Uses(
        "EngineCoreProc.input_queue",
        "sleep while it holds or awaits KV",
        "a callback by which a connector's thread wakes the engine",
        need="speed",
    )
    POLL_BEFORE_STEP = Wraps(
        "Scheduler.schedule",
        "run a load in the step after it lands",
        "a scheduler-side hook for finished loads, called before each step",
        need="speed",
    )
    SLEEP_WHILE_LOADING = Wraps(
        "EngineCoreProc._process_input_queue",
        "sleep while every request awaits KV",
        "counting such an engine as idle, given the callback that wakes it",
        need="speed",
    )
    PARK_REQUESTS = Wraps(
        "Scheduler.schedule, Scheduler.get_request_counts, Scheduler.waiting, "
        "Scheduler._enqueue_waiting_request",
        "keep requests that queue on a peer out of each step's prefix-cache look-ups",
        "a blocked status that a connector can give a request before it has blocks",
        need="speed",
    )
    LOAD_BESIDE_STEP = Uses(
        "Scheduler.defer_block_free, KVCacheCoordinator.enable_partial_hash_hits",
        "start a load beside the step in flight",
        "telling `update_state_after_alloc` whether a step in flight may touch the blocks",
        need="speed",
    )

    # Fixes of vLLM's own faults.
    SEND_ALL_MEDIA = Wraps(
        "Scheduler.schedule",
        "send the V1 model runner the pixels that it needs if a loaded request is preempted",
        "0.34, which has no V1 model runner",
        versions="up to 0.33",
    )
    SPARE_ENCODING_REQUESTS = Wraps(
        "Scheduler.schedule, EncoderCacheManager.allocate, Scheduler._request_blocks_can_be_freed",
        "keep priority scheduling from preempting a request in the step that encodes its image",
        "0.35, which rolls the encoder's allocation back",
        versions="up to 0.34",
    )
    EVICT_UNWRITTEN_BLOCKS = Wraps(
        "Scheduler._preempt_request",
        "keep a block that priority scheduling took out of its step from being a hit, and served to peers",
        "evicting what it had cached for that step",
    )
    FAIL_METADATA_ONLY = Wraps(
        "Scheduler._try_schedule_encoder_inputs",
        "fail one request, and not the engine, when an item has neither content nor KV",
        "the check that came with 0.35, once it covers requests with `ec_transfer_params`",
    )
    DROP_POSITION_DELTA = Uses(
        "Request.kv_transfer_params",
        "keep a client's `mrope_position_delta` from shifting a request's positions",
        "applying the shift only where the loaded KV needs it",
        versions="from 0.35",
    )
    HASH_BOUNDARIES = Wraps(
        "BlockPool.cache_partial_block, BlockPool.take_events",
        "announce the parents of a cache entry inside a block, for `report_all_hash_boundaries`",
        "announcing them itself",
    )
