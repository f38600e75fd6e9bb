"""The module that stands in for ComfyUI's T5. ComfyUI still tokenizes, masks, and applies a prompt's weights."""

from typing import Any

import numpy as np
import torch
from comfy.text_encoders.t5 import T5

from t5serve_client import Error
from t5serve_client.model_check import check_vocabulary, check_width

from .local_server import LocalServer
from .remote_server import RemoteServer

Server = LocalServer | RemoteServer

SMALLEST_SIZES = {"d_model": 1, "d_kv": 1, "d_ff": 1, "num_heads": 1, "vocab_size": 1}
WRONG_MODEL_ADVICE = "Use the T5 that ComfyUI would load for this type."


class IdEmbedding(torch.nn.Module):
    """An embedding whose vector for a token is its id, repeated. ComfyUI embeds the ids before it calls a T5."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight = torch.nn.Parameter(torch.zeros(1))  # ComfyUI asks for its device

    def forward(self, input_ids: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
        return input_ids.float().unsqueeze(-1).expand(-1, -1, self.width)

    def recover_ids(self, embeds: torch.Tensor) -> torch.Tensor:
        input_ids = embeds[:, :, 0].long()
        if not torch.equal(embeds, self(input_ids)):
            raise Error("The prompt has an embedding: for the T5, and t5serve takes only tokens. Remove it.")
        return input_ids


class RemoteT5(torch.nn.Module):
    def __init__(self, server: Server, config: dict[str, Any], tokens_by_id: dict[int, str], zeroes_pads: bool) -> None:
        super().__init__()
        self.server = server
        self.tokens_by_id = tokens_by_id
        self.zeroes_pads = zeroes_pads
        self.shared = IdEmbedding(config["d_model"])
        # Never run. It has the names of T5's weights, by which ComfyUI finds the parts of a LoRA that are for the T5.
        # Its layers are torch's own, since under DynamicVRAM ComfyUI's have no weights until a file is loaded.
        self.encoder = T5(config | SMALLEST_SIZES, None, "cpu", torch.nn).encoder
        self.requires_grad_(False)

    def get_input_embeddings(self) -> IdEmbedding:
        return self.shared

    def forward(
        self,
        input_ids: None,
        attention_mask: torch.Tensor | None,
        embeds: torch.Tensor,
        intermediate_output: int | None = None,
        **_: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the last layer's output and the chosen layer's, which here must be the same."""
        if intermediate_output not in (None, -1):
            cause = f"The workflow stops at layer {intermediate_output}, and a T5 in t5serve runs whole."
            raise Error(f"{cause} Set CLIP Set Last Layer to -1, or remove it.")
        options: dict[str, Any] = {"input_ids": self.shared.recover_ids(embeds).tolist()}
        if attention_mask is not None:
            options["attention_mask"] = attention_mask.tolist()
            options["padding"] = "zeroed" if self.zeroes_pads else "masked"  # zeroed pads are not computed

        results = self.server.encode(**options)
        encodings = np.stack([np.asarray(result.encoding) for result in results])
        check_width(encodings.shape[-1], self.shared.width, WRONG_MODEL_ADVICE)
        for result in results:
            check_vocabulary(result, self.tokens_by_id.get, WRONG_MODEL_ADVICE)
        output = torch.from_numpy(encodings).to(embeds.device)
        return output, output


def check_model(info: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuse a file that is not the T5 of `config`.

    The node gives its server ComfyUI's tokenizer, so the vocabularies always agree. But of ComfyUI's T5s that have the
    same width, one is always a umT5 and the other is not.
    """
    check_width(info["d_model"], config["d_model"], WRONG_MODEL_ADVICE)
    if (info["architecture"] == "umt5") != (config["model_type"] == "umt5"):
        cause = f"{info['model']} is a {info['architecture']}, and this type needs a {config['model_type']}."
        raise Error(f"{cause} {WRONG_MODEL_ADVICE}", "wrong_model")
