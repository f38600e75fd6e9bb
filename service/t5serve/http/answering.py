"""A request's way, the same on every route that runs the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel

from t5serve.engine.cost import Allowance, ReplyForm
from t5serve.engine.engine import Engine, Pending
from t5serve.http.errors import Wording
from t5serve.http.middleware.exchange import Exchange
from t5serve.http.reading import parse_body, read_body
from t5serve.http.waiting import Caller


class Sized(Protocol):
    def reading_size(self) -> int: ...


Body = TypeVar("Body", bound=BaseModel)
Asked = TypeVar("Asked", bound=Sized)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Call(Generic[Asked, Result]):
    """What a route makes of a body: a request for the engine, and how its results are to be written."""

    request: Asked
    submit: Callable[[Asked, Allowance], Pending[Result]]
    write: Callable[[Pending[Result]], Response]
    form: ReplyForm
    params: Mapping[str, str] = field(default_factory=dict)  # the route's names for the engine's fields
    offers_binary: bool = False


async def answer(
    engine: Engine, request: Request, kind: type[Body], translate: Callable[[Body], Call[Any, Any]]
) -> Response:
    exchange: Exchange = request.state.exchange
    body = await read_body(request, engine.limits.max_body_bytes)
    with Caller(request.receive) as caller:
        # Parse.
        call = translate(await caller.convert(len(body.content), partial(parse_body, kind, body)))
        request.state.wording = Wording(kind.model_fields, call.params, call.offers_binary)

        # Tokenize, and queue.
        allowance = Allowance(engine.limits, call.form, exchange.lease)
        pending = await caller.tokenize(call.request.reading_size(), partial(call.submit, call.request, allowance))
        exchange.num_tokens = pending.num_tokens
        exchange.lap("read", pending.job.queued_at)

        # Run.
        await caller.wait(pending.job.future)
        exchange.lap("queue", pending.job.started_at)
        exchange.lap("inference")
        engine.metrics.queue_wait.observe(exchange.stages["queue"])

        # Shape the reply.
        return await caller.convert(allowance.writing_size, partial(call.write, pending))
