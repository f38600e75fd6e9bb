"""The steps from a checkpoint to a verified bundle."""

from pathlib import Path

from t5serve.bundle import folder as bundle
from t5serve.bundle.manifest import FORMAT_VERSION, Manifest
from t5serve.bundle.options import ExportOptions
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from t5serve_export.checkpoint.loader import Checkpoint
from t5serve_export.checkpoint.tokenizer import describe_tokenizer, save_tokenizer
from t5serve_export.checkpoint.weights import save_bias, save_modules, stack_weights
from t5serve_export.progress import note, step
from t5serve_export.stacks import open_unfinished, write_decoder, write_stacks
from t5serve_export.verify.check import check_bundle
from t5serve_export.verify.decoder_check import DecoderAccuracyError
from t5serve_export.verify.reference import Reference, run_reference


def write_bundle(options: ExportOptions, checkpoint: Checkpoint, folder: Path) -> Manifest:
    """Write a bundle into an empty folder. The manifest comes last, once the rest has passed the check."""
    # These read no data, so a checkpoint with a faulty tensor is refused before anything long begins.
    encoder_weights = stack_weights(checkpoint, "encoder")
    decoder_weights = stack_weights(checkpoint, "decoder") if checkpoint.decoding else {}

    _write_tokenizers(checkpoint, folder)
    manifest = _build_manifest(options, checkpoint)
    save_bias(checkpoint, folder / bundle.BIAS)
    save_modules(checkpoint, folder / bundle.MODULES)
    write_stacks(manifest, encoder_weights, decoder_weights, folder)

    with step("Running transformers"):
        reference = run_reference(checkpoint)
    try:
        manifest = _check(manifest, reference, folder)
    except DecoderAccuracyError as cause:
        note(f"{cause} So it stays in fp32.")
        assert manifest.decoding
        decoding = manifest.decoding.model_copy(update={"precision": "fp32"})
        write_decoder(decoding, decoder_weights, {}, folder)
        manifest = _check(manifest.model_copy(update={"decoding": decoding}), reference, folder)
    bundle.write_manifest(folder, manifest)
    return manifest


def _write_tokenizers(checkpoint: Checkpoint, folder: Path) -> None:
    tokenizer = checkpoint.tokenizer
    save_tokenizer(tokenizer, checkpoint.architecture.vocab_size, folder / bundle.TOKENIZER)
    if checkpoint.decoding:
        vocab_size = checkpoint.decoding.architecture.vocab_size
        save_tokenizer(tokenizer, vocab_size, folder / bundle.TARGET_TOKENIZER, target=True)


def _build_manifest(options: ExportOptions, checkpoint: Checkpoint) -> Manifest:
    return Manifest(
        format_version=FORMAT_VERSION,
        model=options.name,
        revision=checkpoint.revision,
        requested_revision=options.revision,
        subfolder=options.subfolder,
        tokenizer=options.tokenizer,
        filename=options.filename,
        adapter=checkpoint.adapter,
        adapter_strength=options.adapter_strength,
        precision=options.precision,
        architecture=checkpoint.architecture,
        tokenization=describe_tokenizer(checkpoint.tokenizer),
        sentence=checkpoint.sentence.model if checkpoint.sentence else None,
        classifier=checkpoint.classifier,
        decoding=checkpoint.decoding,
        checksums={},
    )


def _check(manifest: Manifest, reference: Reference, folder: Path) -> Manifest:
    with step("Checking the bundle against it"):
        new = open_unfinished(manifest, folder)
        return check_bundle(new, open_session(new, DeviceOptions(device="cpu")), reference)
