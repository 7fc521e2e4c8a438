"""A tiny random Qwen2.5-VL, the kind of model for which Dynamo makes up the decode worker's images."""

import json

from tests.support import models

# Each takes the place of a special token that the tokenizer has no use for here.
TOKENS = {"<|vision_start|>": 3, "<|vision_end|>": 4, "<|image_pad|>": 5, "<|video_pad|>": 6}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
PROCESSOR = {
    "processor_class": "Qwen2_5_VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 56 * 56,
    "max_pixels": 224 * 224,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
}


def build(directory, seed):
    import torch
    import transformers

    width, target = models.COMMON["hidden_size"], directory / f"qwen-vl-{seed}"
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [8, 12, 12]}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=models.COMMON | {"num_hidden_layers": 2, "rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": width, "fullatt_block_indexes": [0]},
        vision_start_token_id=TOKENS["<|vision_start|>"],
        vision_end_token_id=TOKENS["<|vision_end|>"],
        image_token_id=TOKENS["<|image_pad|>"],
        video_token_id=TOKENS["<|video_pad|>"],
    )
    with models.new_folder(target) as folder, torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        save_tokenizer(folder)
    return target


def save_tokenizer(folder):
    models.save_tokenizer(folder)
    tokenizer_file, config_file = (folder / name for name in models.TOKENIZER_FILES)
    added = json.loads(tokenizer_file.read_text())["added_tokens"]
    for file in (tokenizer_file, config_file):
        text = file.read_text()
        for token, index in TOKENS.items():
            text = text.replace(added[index]["content"], token)
        file.write_text(text)
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"chat_template": TEMPLATE}))


def write_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    generator, width = torch.Generator().manual_seed(seed), models.COMMON["hidden_size"]
    stem = "base_model.model.model.language_model.layers.0.self_attn.v_proj"
    shapes = {f"{stem}.lora_A.weight": (8, width), f"{stem}.lora_B.weight": (width, 8)}
    folder.mkdir()
    tensors = {name: torch.randn(shape, generator=generator) / 10 for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
