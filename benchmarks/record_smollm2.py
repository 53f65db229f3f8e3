"""Records the layers of SmolLM2-135M, whose activations have real outliers.

    python benchmarks/record_smollm2.py OUTPUT_DIRECTORY

Needs transformers, and downloads the model. Of each op's calls in the 30 layers, the one with the
largest activation is kept.
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ttsconform.golden.foreign.pytorch import record_module

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "She sells six shells. On the 3rd of May, nobody bought one!"


def compute_fused_norm(norm: LlamaRMSNorm, x: torch.Tensor) -> torch.Tensor:
    """Compute RMS norm in one call, as engines do; transformers decomposes it into smaller ops."""
    return torch.nn.functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


if __name__ == "__main__":
    LlamaRMSNorm.forward = compute_fused_norm
    model = AutoModel.from_pretrained(REPOSITORY, dtype=torch.float32)
    with torch.no_grad():
        token_ids = AutoTokenizer.from_pretrained(REPOSITORY)(TEXT, return_tensors="pt").input_ids
        embeddings = model.embed_tokens(token_ids)
        with record_module(model, sys.argv[1], name="smollm2"):
            model(inputs_embeds=embeddings)
            model(inputs_embeds=embeddings[:, :1])  # the first token has the largest activations
