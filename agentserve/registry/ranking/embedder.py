"""Sentence embeddings from an ONNX model, on the CPU."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from agentserve.core.problems import MissingExtra, SetupError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_MOST_TOKENS = 256


class Embedder:
    """For models in the manner of sentence-transformers, whose tokens' vectors are averaged."""

    def __init__(self, weights: Path, tokenizer: Path) -> None:
        import onnxruntime
        import tokenizers

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # texts are short, and its other threads would only spin
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [wanted.name for wanted in self._session.get_inputs()]
        self._tokenizer = tokenizers.Tokenizer.from_file(tokenizer).compile()
        self._truncation = tokenizers.Truncation(max_length=_MOST_TOKENS)
        with weights.open("rb") as file:
            self.fingerprint = hashlib.file_digest(file, "sha256").digest()[:8]
        self.dimensions = self.embed("a first text, to show that the model works").shape[1]

    @classmethod
    def load(cls, name_or_folder: str) -> Embedder:
        """Blocks, and may download. Raises SetupError with the reason."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            return cls(_fetch(name_or_folder, _WEIGHTS), _fetch(name_or_folder, ("tokenizer.json",)))
        except ImportError as error:
            raise MissingExtra("An embedding model", "registry", error) from None
        except SetupError:
            raise
        except Exception as error:  # each of these libraries has errors of its own
            reason = str(error).strip().partition("\n")[0]
            raise SetupError(f"The model {name_or_folder} cannot be loaded: {reason}") from None

    def embed(self, text: str) -> NDArray[np.float32]:
        """Unit vectors: the text's, and then each token's if the model gives them.

        One text at a time: in a quantised model, a batch changes its members' vectors.
        """
        import numpy as np

        encoded = self._tokenizer.encode(text, padding=None, truncation=self._truncation)
        columns = {
            "input_ids": encoded.ids,
            "attention_mask": encoded.attention_mask,
            "token_type_ids": encoded.type_ids,
        }
        output = self._session.run(
            None, {name: np.array([columns[name]], np.int64) for name in self._inputs}
        )[0][0]
        vectors = np.vstack([output.mean(axis=0), output] if output.ndim == 2 else [output], dtype=np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors


def _fetch(source: str, names: tuple[str, ...]) -> Path:
    """The first of these files that the model has. A copy in the hub's cache needs no network."""
    folder = Path(source).expanduser()
    if folder.is_dir() or source.startswith((".", "/", "~")):
        found = next((folder / name for name in names if (folder / name).is_file()), None)
        if found is None:
            raise SetupError(f"The model folder {folder} has no {' or '.join(names)}.")
        return found
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for name in names:
        if isinstance(cached := try_to_load_from_cache(source, name), str):
            return Path(cached)
    for name in names:
        try:
            # Asked once first: a download would retry for half a minute on a machine without a network.
            get_hf_file_metadata(hf_hub_url(source, name))
            return Path(hf_hub_download(source, name))
        except RemoteEntryNotFoundError:
            continue
    raise SetupError(f"The model {source} has no {' or '.join(names)}.")
