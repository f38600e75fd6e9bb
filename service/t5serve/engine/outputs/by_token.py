"""The outputs of /encode that have a row for each token."""

from t5serve.engine.outputs.plan import EncodePlan, InputText, OutputSpec
from t5serve.engine.outputs.tensors import Tensors
from t5serve.runtime.arrays import Activations


def encoding(plan: EncodePlan, text: InputText) -> OutputSpec:
    is_zeroed = plan.request.padding == "zeroed"
    rows = text.tokens.real_rows if is_zeroed else slice(None)

    def make(activations: Activations, tensors: Tensors) -> None:
        tensors.write("encoding", activations["encoding"][rows], at=rows)

    shape = (len(text.tokens.ids), plan.model.arch.d_model)
    return OutputSpec(shapes={"encoding": shape}, make=make, taps=["encoding"], reads_pads=not is_zeroed)


def hidden_states(plan: EncodePlan, text: InputText) -> OutputSpec:
    taps = plan.hidden_state_taps
    is_zeroed = plan.request.padding == "zeroed"
    rows = text.tokens.real_rows if is_zeroed else slice(None)

    def make(activations: Activations, tensors: Tensors) -> None:
        for index, tap in enumerate(taps):
            tensors.write("hidden_states", activations[tap][rows], at=(index, rows))

    shape = (len(taps), len(text.tokens.ids), plan.model.arch.d_model)
    return OutputSpec(shapes={"hidden_states": shape}, make=make, taps=taps, reads_pads=not is_zeroed)


def ffn_activations(plan: EncodePlan, text: InputText) -> OutputSpec:
    plan.model.check_ffn_is_true("output_ffn")
    taps = [f"ffn_activations.{layer}" for layer in plan.selection.layers.indices]

    def make(activations: Activations, tensors: Tensors) -> None:
        for index, tap in enumerate(taps):
            tensors.write("ffn_activations", activations[tap], at=index)

    shape = (len(taps), len(text.tokens.ids), plan.model.arch.d_ff)
    return OutputSpec(shapes={"ffn_activations": shape}, make=make, taps=taps, reads_pads=True)
