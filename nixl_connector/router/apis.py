"""The routes on which vLLM generates and takes `kv_transfer_params`, and how they differ. No I/O."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Api:
    path: str
    prompt_fields: tuple[str, ...]  # Those that make up the prompt. The one that grows by turns comes last.
    max_tokens_field: str = "max_tokens"
    options_field: str | None = None  # The object that holds the sampling options, if the body does not.


COMPLETIONS = Api("/v1/completions", ("prompt_embeds", "prompt"))
CHAT = Api("/v1/chat/completions", ("tools", "documents", "messages"))
CHAT_BATCH = Api("/v1/chat/completions/batch", CHAT.prompt_fields)  # Its answer has no ticket.
RESPONSES = Api("/v1/responses", ("tools", "instructions", "input"), max_tokens_field="max_output_tokens")
ANTHROPIC = Api("/v1/messages", ("tools", "system", "messages"))
COHERE = Api("/cohere/v2/chat", CHAT.prompt_fields)
TOKENS = Api(
    "/inference/v1/generate", ("features", "content_parts", "token_ids"), options_field="sampling_params"
)
SAGEMAKER = Api("/invocations", (*CHAT.prompt_fields, *COMPLETIONS.prompt_fields))

BY_PATH = {
    api.path: api for api in (COMPLETIONS, CHAT, CHAT_BATCH, RESPONSES, ANTHROPIC, COHERE, TOKENS, SAGEMAKER)
}
