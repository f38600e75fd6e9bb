"""Time a diffusion model's prompt, padded to 512 tokens, through TextEncoder and a server, and through transformers."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import click
import torch
import transformers
from torch import Tensor

from benchmarks import report, servers
from benchmarks.earlier import LAST_RELEASE, earlier_commit
from benchmarks.models import WIDENED, bundle_of, checkpoint_of
from benchmarks.servers import Run
from t5serve import TextEncoder
from t5serve.bundle.manifest import Precision
from t5serve_export.verify.samples import PROSE

PADDED_LENGTH = 512
# By name: the tokens of text, and whether the pads are masked.
WORKLOADS = {
    "27 tokens, attended": (27, False),
    "87 tokens, attended": (87, False),
    "27 tokens, masked": (27, True),
    "512 tokens, no pads": (512, False),
}
THEIR_BF16 = "transformers bf16"

Encoder = Callable[..., tuple[Tensor, ...]]  # a TextEncoder, or transformers' own


def make_prompts(checkpoint: Path) -> dict[str, dict[str, Tensor]]:
    """The encoder's arguments, by workload."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompts = {}
    for name, (num_tokens, is_masked) in WORKLOADS.items():
        text = tokenizer([PROSE * 4], truncation=True, max_length=num_tokens)
        padded = tokenizer.pad(text, padding="max_length", max_length=PADDED_LENGTH, return_tensors="pt")
        prompts[name] = dict(padded) if is_masked else {"input_ids": padded.input_ids}
    return prompts


def time_prompt(encoder: Encoder, prompt: dict[str, Tensor], expected: Tensor) -> Run:
    """The run's error is the median distance of a row from the expected one, as a share of its length."""
    time.sleep(0.3)  # the last contender's threads stop spinning
    start = time.perf_counter()
    encoding = encoder(**prompt)[0]
    seconds = time.perf_counter() - start
    distances = (encoding.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return Run(seconds, [], [], error=float(distances.median()))


@click.command(help=__doc__)
@click.option("--model", default=WIDENED, show_default=True)
@click.option("--precision", "precisions", type=click.Choice(["int8", "bf16", "fp32"]), multiple=True)
@click.option("--commit", is_flag=False, flag_value=LAST_RELEASE, help="Add the last release, or a commit after it.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@torch.inference_mode()
def main(model: str, precisions: tuple[Precision, ...], commit: str | None, rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    checkpoint = checkpoint_of(model)
    prompts = make_prompts(checkpoint)
    reference = transformers.T5EncoderModel.from_pretrained(checkpoint, dtype=torch.float32)
    expected = {name: reference(**prompt)[0] for name, prompt in prompts.items()}
    del reference

    contenders = []
    pairs: list[tuple[str, str]] = []
    for precision in precisions or ("int8", "bf16", "fp32"):
        contenders.append(servers.t5serve(precision, bundle_of(checkpoint, precision).folder, "cpu"))
        pairs.append((precision, THEIR_BF16))
        if commit:
            contenders.append(earlier_commit(f"{commit} {precision}", commit, checkpoint, precision, []))
            pairs.append((precision, contenders[-1].name))

    results: dict[str, report.Runs] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        encoders: dict[str, Encoder] = {}
        for server in contenders:
            stack.enter_context(server.running())
            encoders[server.name] = TextEncoder(f"127.0.0.1:{server.port}", cache_size=0)
        encoders[THEIR_BF16] = transformers.T5EncoderModel.from_pretrained(checkpoint, dtype=torch.bfloat16)
        for encoder in encoders.values():
            encoder(**prompts["27 tokens, attended"])  # a first run pays for memory that later ones reuse

        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            for workload, prompt in prompts.items():
                for name in reversed(encoders) if number % 2 else encoders:
                    results[workload][name].append(time_prompt(encoders[name], prompt, expected[workload]))

    print(f"\n{model}, median of {rounds} rounds.\n{report.hardware()}.")
    report.print_times(results, list(encoders))
    report.print_ratios(results, pairs)
    rows = []
    for workload, runs in results.items():
        rows.append([workload, *(f"{runs[name][0].error:.2e}" for name in encoders)])
    report.print_table(["A row's median error", *encoders], rows)


if __name__ == "__main__":
    main()
