"""One graph, loaded into onnxruntime."""

import mmap
from collections.abc import Mapping
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from onnxruntime import OrtValue

from t5serve.bundle.folder import Bundle, StackFiles
from t5serve.bundle.manifest import Precision
from t5serve.runtime.arrays import Arrays
from t5serve.runtime.device import Device
from t5serve.runtime.packing import cache_input, cache_output

ONNX_TYPES = {"fp32": 1, "fp16": 10, "bf16": 16}
# onnxruntime keeps the memory of its largest run. After one of this many times a usual batch, it gives it back.
OUTSIZE_BATCHES = 4


class Graph:
    def __init__(self, bundle: Bundle, files: StackFiles, precision: Precision, device: Device) -> None:
        self._device = device
        self._arithmetic = device.arithmetic(precision)
        model = bundle.read(files.graph if self._arithmetic == "fp32" else files.half_graph)
        self._weights = bundle.read_weights(files.weights)  # onnxruntime reads them where they lie
        self._session = device.load(model, _session_options(device, files.weights, self._weights))
        if device.copies_weights:
            self._weights.close()
        self._shrinking = device.shrinking_options()

    def allocate(self, num_rows: int, width: int) -> OrtValue:
        """Allocate one of the KV cache's tensors on the device, with nothing written to it."""
        element_type = ONNX_TYPES[self._arithmetic]
        try:
            return OrtValue.ortvalue_from_shape_and_type([num_rows, width], element_type, *self._device.memory_device)
        except RuntimeError as error:  # onnxruntime has no class for it
            raise MemoryError(f"There is no memory for a KV cache of {num_rows} tokens.") from error

    def run(self, outputs: list[str], inputs: Arrays, caches: Mapping[str, OrtValue] | None = None) -> Arrays:
        """Run the graph, and return the named outputs. `caches` are updated in place."""
        is_outsize = len(inputs["input_ids"]) > OUTSIZE_BATCHES * self._device.tuning.max_batch_tokens
        options = self._shrinking if is_outsize else None
        try:
            if caches is None:
                results = self._session.run(outputs, inputs, options)
            else:
                results = self._run_on_caches(outputs, inputs, caches, options)
        except Exception as error:
            self._device.recover(error)
            raise
        return dict(zip(outputs, results, strict=True))

    def _run_on_caches(
        self, outputs: list[str], inputs: Arrays, caches: Mapping[str, OrtValue], options: onnxruntime.RunOptions | None
    ) -> list[NDArray[Any]]:
        binding = self._session.io_binding()
        with self._device.binding_lock:
            for name, array in inputs.items():
                binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
            for name in outputs:
                binding.bind_output(name)
            for name, cache in caches.items():
                # Unless its output is bound to the same memory, onnxruntime copies the whole cache.
                binding.bind_ortvalue_input(cache_input(name), cache)
                binding.bind_ortvalue_output(cache_output(name), cache)
            self._session.run_with_iobinding(binding, options)
        results = binding.get_outputs_as_ortvaluevector()
        return [results[index].numpy() for index in range(len(outputs))]


def _session_options(device: Device, weights_name: str, weights: mmap.mmap) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = device.threads
    # Between runs the cores belong to tokenizing and serializing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # An idle thread waits this long for the next operator. Any longer, it takes a core from another batch.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
    # A memory plan holds for one set of shapes, and ours never repeat: the plans would only pile up.
    options.enable_mem_pattern = False
    # Keeping a buffer for the next tensor of its shape would withhold it from the arena in between.
    options.enable_mem_reuse = False
    # The default order runs the taps last, and so keeps every layer's queries, keys and values alive.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Stock operators unpack each weight once, at load. By default onnxruntime leaves those over 1 GiB to every run.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", "0")

    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    options.add_external_initializers_from_files_in_memory([weights_name], [weights], [len(weights)])
    if device.kernels:
        device.kernels.register(options)
    return options
