"""ComfyUI's `CLIP`, which refuses what would need the T5's weights."""

from typing import Any, NoReturn

import comfy.sd

from t5serve_client import Error

LORA_REFUSAL = (
    "A LoRA in this workflow changes the T5, which runs in t5serve. To leave that part out, switch skip_t5_loras on "
    "in Load CLIP (t5serve). To keep it, also set t5_name to none, and url to a server that merges it: "
    "{} --adapter LORA_FILE --adapter-strength STRENGTH_CLIP"
)


class RemoteClip(comfy.sd.CLIP):  # type: ignore[misc]
    def __init__(self, clip: Any, t5_name: str, skip_t5_loras: bool) -> None:
        """Take over the parts of `clip`, whose encoder `t5_name` holds a `RemoteT5`."""
        self.__dict__.update(vars(clip))
        self._t5_name = t5_name
        self._skip_t5_loras = skip_t5_loras

    def clone(self, *args: Any, **kwargs: Any) -> "RemoteClip":
        return RemoteClip(super().clone(*args, **kwargs), self._t5_name, self._skip_t5_loras)

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        """Apply the LoRAs to the other encoders. ComfyUI calls this before it encodes a prompt."""
        for patches in (self.patcher.patches, *self.patcher.hook_patches.values()):
            for weight_name in [name for name in patches if name.startswith(f"{self._t5_name}.")]:
                for strength, *_ in patches[weight_name]:
                    self._check_t5_lora(strength)
                del patches[weight_name]
        patcher = super().load_model(*args, **kwargs)

        # The bypass loader patches no weight. It has now replaced a layer's `forward` with a method of its hook.
        for layer in self._remote_t5().modules():
            hook = getattr(layer.forward, "__self__", None)
            self._check_t5_lora(getattr(hook, "multiplier", 0))
        return patcher

    def get_sd(self) -> NoReturn:
        raise Error("This CLIP cannot be saved or merged into another, since its T5's weights are in t5serve.")

    state_dict_for_saving = get_key_patches = get_sd

    def _check_t5_lora(self, strength: float) -> None:
        if strength != 0 and not self._skip_t5_loras:
            raise Error(LORA_REFUSAL.format(self._remote_t5().server.serve_command))

    def _remote_t5(self) -> Any:
        return getattr(self.cond_stage_model, self._t5_name).transformer
