"""Downloads the pretrained models that the tests use into the Hugging Face cache."""

from huggingface_hub import hf_hub_download

PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FILE_NAMES = {
    "rhasspy/piper-voices": [PIPER_VOICE, f"{PIPER_VOICE}.json"],
    "onnx-community/Kokoro-82M-v1.0-ONNX": ["onnx/model.onnx", "tokenizer.json"],
    "facebook/wav2vec2-base-960h": [
        "config.json",
        "model.safetensors",
        "preprocessor_config.json",
        "special_tokens_map.json",
        "tokenizer_config.json",
        "vocab.json",
    ],
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
}

for repository, file_names in FILE_NAMES.items():
    for file_name in file_names:
        hf_hub_download(repository, file_name)
