"""Trace a model to the list of its steps, and fold steps into the linear layers, so that there are fewer to run."""

import operator
from typing import Any

from torch import Tensor, fx, nn

from t5serve.bundle.manifest import Activation
from t5serve_export.model import packed


def trace(model: nn.Module) -> fx.Graph:
    """Trace and fuse the model. No step is computed, so it may be on the meta device."""
    graph = fx.Tracer().trace(model)
    for node in graph.nodes:
        if isinstance(_module_of(model, node), nn.Linear):
            while _fold_next_step(model, node):
                pass
            _fold_norm(model, node)
        elif node.target is packed.attend_packed:
            _merge_projections(model, node)
        elif node.target is packed.edit_and_take_rows:
            _lift_norm(model, node)
    return graph


def _fold_next_step(model: nn.Module, linear: fx.Node) -> bool:
    """Fuse the next step into a linear layer, as its keyword argument `activation`, `gate` or `residual`."""
    step = linear.next
    if list(linear.users) != [step]:
        return False
    others = [argument for argument in step.args if argument is not linear]
    if activation := _activation_of(model, step):
        linear.update_kwarg("activation", activation)
    elif step.target is operator.mul:
        linear.update_kwarg("gate", others[0])
    elif step.target is operator.add:
        linear.update_kwarg("residual", others[0])
    else:
        return False
    step.replace_all_uses_with(linear)
    step.graph.erase_node(step)
    return True


def _lift_norm(model: nn.Module, site: fx.Node) -> None:
    """Move a norm in front of a site, so that it fuses with its sum. The site then normalizes edited rows again."""
    linear = site.all_input_nodes[0]
    [edited] = [user for user in site.users if user.args[1] == 0]
    norms = [user for user in edited.users if isinstance(_module_of(model, user), nn.RMSNorm)]
    if "residual" not in linear.kwargs or not norms:
        return
    [norm] = norms
    with site.graph.inserting_after(site):
        norm.replace_all_uses_with(site.graph.call_function(operator.getitem, (site, 2)))
    norm.update_arg(0, linear)
    site.prepend(norm)
    site.kwargs = {"normed": norm, "norm": str(norm.target)}
    _fold_norm(model, linear)


def _fold_norm(model: nn.Module, linear: fx.Node) -> None:
    """Fuse the residual stream's next RMSNorm into the layer that adds to the stream, as its second output."""
    norms = [user for user in linear.users if isinstance(_module_of(model, user), nn.RMSNorm)]
    if "residual" not in linear.kwargs or not norms:
        return
    graph = linear.graph
    with graph.inserting_before(linear.next):
        stream = graph.call_function(operator.getitem, (linear, 0))
        linear.replace_all_uses_with(stream, delete_user_cb=lambda user: user is not stream)
        normed = graph.call_function(operator.getitem, (linear, 1))
    linear.update_kwarg("norm", str(norms[0].target))
    norms[0].replace_all_uses_with(normed)
    graph.erase_node(norms[0])


def _merge_projections(model: nn.Module, attention: fx.Node) -> None:
    """Merge the layers that make an attention's queries, keys and values into one."""
    queries, keys, values = projections = attention.all_input_nodes[:3]
    if not isinstance(_module_of(model, keys), nn.Linear):  # the decoder's come from its KV cache
        return
    graph = attention.graph
    taps = [tap for projection in projections for tap in projection.users if tap is not attention]
    with graph.inserting_before(attention):
        thirds = graph.call_function(take_thirds, (queries, *(tap.args[1] for tap in taps)))
        for index, tap in enumerate(taps):
            tap.replace_all_uses_with(graph.call_function(operator.getitem, (thirds, index)))
            graph.erase_node(tap)
    queries.update_kwarg("merged", (str(keys.target), str(values.target)))
    attention.args = (queries, None, None, *attention.args[3:])
    graph.erase_node(keys)
    graph.erase_node(values)


def merged_layers(linear: fx.Node) -> list[str]:
    """The names of the linear layers that a step runs as one."""
    others: Any = linear.kwargs.get("merged", ())
    return [str(linear.target), *others]


def take_thirds(merged: Tensor, *rows: Tensor) -> list[Tensor]:
    """The taps of the queries, keys and values, in one step."""
    return [third[own_rows] for third, own_rows in zip(merged.chunk(3, dim=1), rows, strict=True)]


def _module_of(model: nn.Module, step: fx.Node) -> nn.Module | None:
    return model.get_submodule(str(step.target)) if step.op == "call_module" else None


def _activation_of(model: nn.Module, step: fx.Node) -> Activation | None:
    match _module_of(model, step):
        case nn.ReLU():
            return "relu"
        case nn.GELU(approximate="tanh"):
            return "gelu_tanh"
        case nn.GELU():
            return "gelu"
        case nn.SiLU():
            return "silu"
    return None
