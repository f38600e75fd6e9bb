"""Trace a model to the list of its steps, and fold into each linear layer the elementwise steps that follow it."""

import operator

from torch import fx, nn

from t5serve.bundle.manifest import Activation


def trace(model: nn.Module) -> fx.Graph:
    """No step is computed, so the model may be on the meta device."""
    graph = fx.Tracer().trace(model)
    for node in graph.nodes:
        if node.op == "call_module" and isinstance(model.get_submodule(node.target), nn.Linear):
            while _fold_next_step(model, node):
                pass
    return graph


def _fold_next_step(model: nn.Module, linear: fx.Node) -> bool:
    """The step becomes a keyword argument of the linear layer: `activation`, `gate` or `residual`."""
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


def _activation_of(model: nn.Module, step: fx.Node) -> Activation | None:
    if step.op != "call_module":
        return None
    match model.get_submodule(str(step.target)):
        case nn.ReLU():
            return "relu"
        case nn.GELU(approximate="tanh"):
            return "gelu_tanh"
        case nn.GELU():
            return "gelu"
        case nn.SiLU():
            return "silu"
    return None
