"""Converts a small public cross-encoder to GGUF, for tests of reranking on llama.cpp."""

import json
import re
from pathlib import Path

from gguf import MODEL_ARCH, GGUFWriter, PoolingType, TokenType, get_tensor_name_map
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

_REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def write_reranker(target: Path) -> None:
    folder = Path(snapshot_download(_REPOSITORY, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = GGUFWriter(target, "bert")
    writer.add_block_count(blocks := config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(PoolingType.RANK)
    _add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])

    names = get_tensor_name_map(MODEL_ARCH.BERT, blocks)
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, part = name.removeprefix("bert.").rpartition(".")
        if part in ("weight", "bias"):
            writer.add_tensor(f"{_HEAD.get(layer) or names.get_name(layer)}.{part}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: GGUFWriter, ids: dict[str, int]) -> None:
    """llama.cpp marks the pieces that begin a word, where BERT marks those that do not."""
    pieces = sorted(ids, key=ids.__getitem__)
    special = {each for each in pieces if re.fullmatch(r"\[\w+\]", each)}
    start = "\N{LOWER ONE EIGHTH BLOCK}"
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [e if e in special else e[2:] if e.startswith("##") else start + e for e in pieces]
    )
    writer.add_token_types(
        [TokenType.CONTROL if e in special else TokenType.NORMAL for e in pieces]
    )
    writer.add_token_type_count(2)
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_eos_token_id(ids["[SEP]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])
    writer.add_add_eos_token(True)
