"""A bundle once it is loaded: everything that turning a request into tasks needs."""

from t5serve.bundle.folder import Bundle
from t5serve.engine.cost import WorkModel
from t5serve.engine.limits import Limits
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.outputs.pooling import load_poolers
from t5serve.engine.text.reader import InputReader
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.errors import RequestError
from t5serve.runtime.bias import load_bias_tables
from t5serve.runtime.session import Session


class LoadedBundle:
    def __init__(self, bundle: Bundle, session: Session, limits: Limits, mono_t5: MonoT5) -> None:
        self.limits = limits
        self.mono_t5 = mono_t5
        self.fingerprint = bundle.fingerprint
        self.manifest = bundle.manifest
        self.arch = bundle.manifest.architecture
        self.session = session
        self.tokenizer = Tokenizer(bundle)
        self.target_tokenizer = Tokenizer(bundle, target=True) if bundle.manifest.decoding else None
        self.reader = InputReader(self.tokenizer, bundle.manifest, limits)
        self.poolers = load_poolers(bundle)
        self.bias_tables = load_bias_tables(bundle)
        self.work = WorkModel(self.arch)

    def check_ffn_is_true(self, param: str) -> None:
        """Refuse to read or edit feed-forward activations that are not the checkpoint's."""
        if self.manifest.has_rescaled_ffn:
            cause = "This int8 bundle was first exported in format 1, which rescaled its feed-forward activations."
            raise RequestError("unsupported_output", cause, "export the checkpoint again", param=param)
