"""A real language model, small enough for a CPU, behind llama.cpp's OpenAI-compatible server."""

import contextlib
import fcntl
import json
import re
import shutil
from pathlib import Path

from tests.support.processes import ROOT, ServerProcess

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = SOURCE.partition("/")[2]


@contextlib.contextmanager
def llama_server(folder):
    """Gives its base URL."""
    assert shutil.which("llama-server"), "llama.cpp is missing. `scripts/test --all` installs it."
    arguments = ["--model", converted(), "--alias", NAME, "--host", "127.0.0.1", "--port", 0]
    # One thread, since several wait for each other on a busy machine.
    limits = ["--threads", 1, "--parallel", 1, "--ctx-size", 2048, "--n-predict", 24, "--temp", 0]
    server = ServerProcess([*arguments, *limits, "--jinja", "--offline"], folder, command=["llama-server"])
    try:
        listening = re.compile(r"listening on (http://\S+)")
        yield listening.search(server.wait_for("all slots are idle", 300).stderr)[1] + "/v1"
    finally:
        server.kill()


def converted():
    """The model as a GGUF file, made on first use."""
    path = ROOT / ".tools" / f"{NAME}.gguf"
    path.parent.mkdir(exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against the other test processes
        if not path.exists():
            _convert(unfinished := path.with_suffix(".part"))
            unfinished.rename(path)
    return path


def _convert(path):
    import gguf

    config = json.loads(_download("config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads(_download("tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if one in special else "NORMAL"] for one in tokens])
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(json.loads(_download("tokenizer_config.json").read_bytes())["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in _tensors(_download("model.safetensors")):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp interleaves the two halves of each head
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        stored = weights.astype("float16" if weights.ndim > 1 else "float32")
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(path):
    """The safetensors library gives bfloat16 only through a deep-learning framework."""
    import numpy

    data = numpy.memmap(path, "uint8", "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16", entry  # the upper half of a float32
            halves = numpy.asarray(data[start:][slice(*entry["data_offsets"])]).view("<u2")
            yield name, (halves.astype("uint32") << 16).view("float32").reshape(entry["shape"])


def _download(name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(SOURCE, name))
