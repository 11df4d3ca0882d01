"""Converts SmolLM2 from Hugging Face's format to an 8-bit GGUF file for llama.cpp.

llama.cpp's own converter needs PyTorch and is not packaged with its binaries.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

ARCHITECTURE = gguf.MODEL_ARCH.LLAMA


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, source: Path, template: str) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {
        added["content"] for added in tokenizer["added_tokens"] if added["special"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL
            for token in tokens
        ]
    )
    special = gguf.SpecialVocab(source, load_merges=True)
    special.chat_template = template
    special.add_to_gguf(writer, quiet=True)


def weights(tensor: LocalTensor) -> NDArray[np.float32]:
    if tensor.dtype != "BF16":
        raise SystemExit(f"expected BF16 weights, not {tensor.dtype}")
    return gguf.dequantize(tensor.mmap_bytes(), gguf.GGMLQuantizationType.BF16).reshape(
        tensor.shape
    )


def interleave(rows: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Rotary embedding pairs a head's two halves in transformers, and neighbours in llama.cpp."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def add_tensors(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURE, config["num_hidden_layers"])
    rotated = {
        "q_proj": config["num_attention_heads"],
        "k_proj": config["num_key_value_heads"],
    }
    with SafetensorsLocal(source / "model.safetensors") as tensors:
        for name, tensor in tensors.items():
            data = weights(tensor)
            if heads := rotated.get(name.split(".")[-2]):
                data = interleave(data, heads)
            kind = gguf.GGMLQuantizationType["Q8_0" if data.ndim == 2 else "F32"]
            new_name = names[name.removesuffix(".weight")] + ".weight"
            writer.add_tensor(new_name, gguf.quantize(data, kind), raw_dtype=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source", type=Path, help="the directory of the downloaded model"
    )
    parser.add_argument(
        "template", type=Path, help="the chat template to put in the file"
    )
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()

    config = json.loads((arguments.source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(arguments.output, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    add_shape(writer, config)
    add_tokenizer(writer, arguments.source, arguments.template.read_text())
    add_tensors(writer, arguments.source, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
