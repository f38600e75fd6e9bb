"""The steps that all routes that run the model share, between parsing the request and writing the response."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from t5serve.engine.engine import Engine, Request
from t5serve.engine.tasks.task import results_of, unknown_share
from t5serve.http.admission import ResponseFormat, admit
from t5serve.http.context import SIZE_CLASSES, VALUES_PER_CHARACTER, RequestContext
from t5serve.http.responses import json_response, small_json_response


@dataclass(frozen=True)
class Inference:
    results: Iterable[Any] = ()  # one for each input, made only as it is read
    num_tokens: int = 0
    serialize_cost: int = 0  # of reading and writing the results, for `RequestContext.offload`


async def infer(
    engine: Engine, context: RequestContext, request: Request, response_format: ResponseFormat = "json"
) -> Inference:
    # Plan: tokenize the request, and check it.
    tasks, cost = await context.offload(request.reading_size(), engine.plan, request, context.memory.reserve)
    context.num_unknown = sum(task.num_unknown for task in tasks)
    if context.num_unknown:
        context.unknown_share = unknown_share(tasks)

    # Admit: refuse it if its reply is too large, or there is no memory for it now.
    admit(cost, response_format, engine.limits, context.memory)

    # Run.
    job = engine.submit(tasks)
    context.timings["read"] = job.queued_at - context.start
    try:
        await context.wait(job.future)
    finally:
        context.num_tokens = sum(task.num_tokens for task in tasks)
    assert job.started_at is not None
    context.timings["queue"] = job.started_at - job.queued_at
    context.timings["inference"] = time.perf_counter() - job.started_at

    # Tensors in the binary form are sent as they lie. All else is written value by value.
    num_written = cost.label_bytes // 2 + (cost.num_values if response_format == "json" else 0)
    return Inference(results_of(tasks), context.num_tokens, num_written // VALUES_PER_CHARACTER)


async def respond_in_json(context: RequestContext, content: object, serialize_cost: int) -> Response:
    """Write the content, with any iterator in it as a list. A large response is written on a thread, in pieces."""
    if serialize_cost < SIZE_CLASSES[0]:
        return small_json_response(content)
    return await context.offload(serialize_cost, json_response, content)
