"""The outputs of /encode, and which of them a request asks for.

Each is one function, which says what it reads of the graph, what it makes, and how. To add one, write such a function
and give it a row in `OUTPUTS`.
"""

from t5serve.engine.outputs import by_head, by_token, vectors
from t5serve.engine.outputs.attention import refuse_idle_selection
from t5serve.engine.outputs.plan import OutputPlanner
from t5serve.engine.requests import EncodeRequest
from t5serve.errors import RequestError
from t5serve_client.errors import Remedy

# By the option that asks for it.
OUTPUTS: dict[str, OutputPlanner] = {
    "keep_encoding": by_token.encoding,
    "pooling": vectors.embedding,
    "spans": vectors.span_embeddings,
    "output_hidden_states": by_token.hidden_states,
    "pool_hidden_states": vectors.layer_embeddings,
    "output_attentions": by_head.attentions,
    "output_position_bias": by_head.position_bias,
    "output_qkv": by_head.queries_keys_and_values,
    "output_head_outputs": by_head.head_outputs,
    "output_ffn": by_token.ffn_activations,
    "output_head_stats": by_head.head_statistics,
}
# Those that `layers` and `heads` select from. `layers` also selects from `output_ffn`.
BY_HEAD = {
    by_head.attentions,
    by_head.position_bias,
    by_head.queries_keys_and_values,
    by_head.head_outputs,
    by_head.head_statistics,
}


def choose_outputs(request: EncodeRequest) -> list[OutputPlanner]:
    """The outputs that a request asks for. An option that would have no effect on them is refused."""
    options = [option for option in OUTPUTS if getattr(request, option) not in (None, False)]
    if "spans" in options and "pooling" in options:
        options.remove("pooling")  # it says how the spans are pooled
    if request.pool_hidden_states:
        _check_pooled_layers(request)
        options.remove("output_hidden_states")  # it says which are pooled
    is_pooled = "spans" in options or "pooling" in options
    if not is_pooled and "keep_encoding" not in options:
        options.insert(0, "keep_encoding")
    outputs = [OUTPUTS[option] for option in options]

    if request.normalize and not is_pooled:
        remedies = (Remedy("add {}", "pooling", "model"), "leave it out")
        raise RequestError("invalid_value", "normalize applies to pooled vectors.", *remedies, param="normalize")
    if request.query_positions and not (request.output_attentions or request.output_position_bias):
        cause = "query_positions selects rows of attentions and position_bias."
        remedies = (Remedy("add {}", "output_attentions", True), "leave it out")
        raise RequestError("invalid_value", cause, *remedies, param="query_positions")
    if (request.layers or request.heads) and BY_HEAD.isdisjoint(outputs):
        if request.layers and request.output_hidden_states and not request.output_ffn:
            cause = "layers does not select from the hidden states."
            raise RequestError("invalid_value", cause, "give the indices as output_hidden_states", param="layers")
        refuse_idle_selection(request, ["heads"] if request.output_ffn else ["layers", "heads"])
    return outputs


def _check_pooled_layers(request: EncodeRequest) -> None:
    if not (request.pooling and request.output_hidden_states):
        cause = "pool_hidden_states needs both pooling and output_hidden_states."
        missing = ("output_hidden_states", True) if request.pooling else ("pooling", "mean")
        remedies = (Remedy("add {}", *missing), "leave it out")
        raise RequestError("invalid_value", cause, *remedies, param="pool_hidden_states")
