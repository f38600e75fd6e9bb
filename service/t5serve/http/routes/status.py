"""The routes that tell of the server itself."""

import prometheus_client
from fastapi import FastAPI, Response

from t5serve.engine.engine import Engine
from t5serve.errors import RequestError
from t5serve.http import openapi, schemas

PROMETHEUS_TEXT = {"content": {"text/plain": {"schema": {"type": "string"}}}}


def add_status_routes(app: FastAPI, engine: Engine) -> None:
    @app.get("/info", responses=openapi.replies(401))
    async def info() -> schemas.Info:
        """The model, the device, the limits, and the error that the export measured."""
        manifest, model = engine.manifest, engine.model
        arch, decoding = manifest.architecture, manifest.decoding
        return schemas.Info(
            **manifest.model_dump(include={"model", "revision", "precision", "verification"}),
            **arch.model_dump(include={"d_model", "num_layers", "num_heads", "d_kv", "vocab_size"}),
            **arch.model_dump(include={"attention_scale", "positions"}),
            relative_bias=arch.num_bias_tables > 0,
            decoder=decoding
            and schemas.DecoderInfo(**decoding.architecture.model_dump(include={"num_layers", "num_heads"})),
            embedding_size=model.pooler.width("model"),
            prompts=model.pooler.model.prompts,
            default_prompt=model.pooler.model.default_prompt,
            default_max_length=model.inputs.default_max_length,
            architecture=arch.family,
            provider=engine.provider,
            limits=engine.limits.model_dump(exclude={"truncate"}) | {"max_length": model.inputs.max_length},
            truncate=engine.limits.truncate,
            version=app.version,
        )

    @app.get("/health", responses=openapi.replies(503))
    async def health() -> schemas.Health:
        """200 as long as inference is alive, however busy it is."""
        if not engine.alive:
            raise RequestError("unavailable", "Inference has stopped. Restart the server.")
        return schemas.Health(status="ok")

    @app.get("/metrics", response_class=Response, responses=openapi.replies(401) | {200: PROMETHEUS_TEXT})
    async def metrics() -> Response:
        """Prometheus text."""
        text = prometheus_client.generate_latest(engine.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
