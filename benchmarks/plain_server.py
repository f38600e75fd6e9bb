"""The baseline: FastAPI and transformers as one would first write them. Usage: plain_server.py MODEL DEVICE PORT"""

import sys
import threading

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from transformers import AutoModelForTextEncoding, AutoTokenizer


class Body(BaseModel):
    text: list[str]
    pooling: str | None = None
    output_attentions: bool = False


def create_app(name: str, device: str) -> FastAPI:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForTextEncoding.from_pretrained(name, dtype=torch.float32).to(device).eval()
    default_attention = model.config._attn_implementation
    one_at_a_time = threading.Lock()  # concurrent forward passes only fight over the cores
    app = FastAPI()

    @app.get("/health")
    def health() -> str:
        return "ok"

    @app.post("/encode")
    def encode(body: Body) -> JSONResponse:
        with one_at_a_time, torch.inference_mode():
            batch = tokenizer(body.text, padding=True, return_tensors="pt").to(device)
            attention = "eager" if body.output_attentions else default_attention  # only eager gives weights
            if attention != model.config._attn_implementation:
                model.set_attn_implementation(attention)
            output = model(**batch, output_attentions=body.output_attentions)
        results = []
        for index, length in enumerate(batch.attention_mask.sum(dim=1).tolist()):
            encoding = output.last_hidden_state[index, :length]
            result = {"embedding": encoding.mean(dim=0)} if body.pooling else {"encoding": encoding}
            if body.output_attentions:
                result["attentions"] = torch.stack([a[index, :, :length, :length] for a in output.attentions])
            results.append({field: tensor.tolist() for field, tensor in result.items()})
        return JSONResponse({"results": results})  # returning the dict itself would be several times slower

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(sys.argv[1], sys.argv[2]), port=int(sys.argv[3]), log_level="warning")
