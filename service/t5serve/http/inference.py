"""The steps that all routes that run the model share, between parsing the request and writing the response."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from t5serve.engine.engine import Engine, Request
from t5serve.engine.tasks.task import Task, results_of, unknown_share
from t5serve.http.admission import ResponseFormat
from t5serve.http.context import SIZE_CLASSES, VALUES_PER_CHARACTER, RequestContext
from t5serve.http.responses import json_response, small_json_response


@dataclass(frozen=True)
class Inference:
    results: Iterable[Any] = ()  # one for each input, made only as it is read
    num_tokens: int = 0  # for `usage`, which counts no pads
    serialize_cost: int = 0  # of reading and writing the results, for `RequestContext.offload`


async def infer(
    engine: Engine, context: RequestContext, request: Request, response_format: ResponseFormat = "json"
) -> Inference:
    cost = request.tokenize_cost()
    tasks, serialize_cost = await context.offload(
        cost, _plan_and_admit, engine, context, request, cost, response_format
    )

    job = engine.submit(tasks)
    context.timings["read"] = job.queued_at - context.start
    try:
        await context.wait(job.future)
    finally:
        context.num_tokens = sum(task.num_tokens + task.num_pads for task in tasks)
    assert job.started_at is not None
    context.timings["queue"] = job.started_at - job.queued_at
    context.timings["inference"] = time.perf_counter() - job.started_at
    return Inference(results_of(tasks), sum(task.num_tokens for task in tasks), serialize_cost)


def _plan_and_admit(
    engine: Engine, context: RequestContext, request: Request, tokenize_cost: int, response_format: ResponseFormat
) -> tuple[Sequence[Task[Any]], int]:
    """Tokenize and check a request, and reserve its memory. Returns its tasks, and the cost of writing its reply."""
    engine.check_room(tokenize_cost)
    tasks, estimate = engine.plan(request, context.memory.reserve)
    context.num_unknown = sum(task.num_unknown for task in tasks)
    if context.num_unknown:
        context.unknown_share = unknown_share(tasks)

    metadata_bytes = context.admission.metadata_bytes(estimate, len(tasks))
    context.admission.admit(estimate, metadata_bytes, response_format, context.memory)

    # Tensors in the binary form are sent as they lie. All else is written value by value.
    num_written = metadata_bytes // 2 + (estimate.num_values if response_format == "json" else 0)
    return tasks, num_written // VALUES_PER_CHARACTER


async def respond_in_json(context: RequestContext, content: object, serialize_cost: int) -> Response:
    """Write the content, with any iterator in it as a list. A large response is written on a thread, in pieces."""
    if serialize_cost < SIZE_CLASSES[0]:
        return small_json_response(content)
    return await context.offload(serialize_cost, json_response, content)
