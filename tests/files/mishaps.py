"""A seeded story of kills, edits of the input, and a user's changes to the output. It runs with and without Ray."""

import random
import shutil
import signal

import h5py
import pyarrow.parquet
import safetensors.numpy

from tests.files.running import (
    assert_same_output,
    listing,
    read_descriptions,
    read_output,
    read_rejects,
    run_job,
    start_job,
    write_records,
)

WORDS = ["the", "cat", "river", "winter", "rain", "sat", "on", "a"]
OPTIONS = ["--pooling", "mean", "--keep-encoding", "--max-length", 60]


def live_through_mishaps(folder, output_name, model, seed, num_rounds, flags=(), most_kills=2):
    """No run may lose a user's change. Once the user has moved those away, the output must equal a clean run's."""
    rng = random.Random(f"{output_name} {seed}")
    records = [new_record(rng) for _ in range(16)]
    source, output, clean = folder / "input.jsonl", folder / "lived" / output_name, folder / "clean" / output_name
    arguments = [source, "-o", output, *model, *OPTIONS, *flags, "--update"]
    users_files = {}

    def edit_and_run(fatal_step=None):
        edit(records, rng)
        write_records(source, records)
        child = start_job(arguments, output.parent, fatal_step)
        child.join()
        assert {path: path.read_bytes() for path in users_files} == users_files
        assert child.exitcode in (0, 3, -signal.SIGKILL) or (child.exitcode == 1 and users_files)
        return child.exitcode

    def move_away(paths):
        for path in list(paths):
            path.unlink()
            del users_files[path]

    num_kills = num_stops = 0
    for _ in range(num_rounds):
        for _ in range(rng.randint(1, most_kills)):
            num_kills += edit_and_run(rng.randint(4, 18 if output.suffix else 50)) == -signal.SIGKILL
            damage_unfinished_work(output, rng)
            if output.exists() and rng.random() < 0.5:
                changed = change_output(output, rng)
                users_files |= {path: path.read_bytes() for path in changed}
                num_stops += edit_and_run() == 1
                move_away(changed)
            if output.is_dir():
                notes = rng.choice([output, *output.glob("a")]) / rng.choice(["notes.md", "empty.safetensors"])
                notes.touch()
                users_files[notes] = b""
        status = edit_and_run()
        move_away(users_files)

        shutil.rmtree(clean.parent, ignore_errors=True)
        assert status == run_job(source, "-o", clean, *model, *OPTIONS).status != 1
        assert_same_output(output, read_output(clean))
        assert read_rejects(output) == read_rejects(clean)
        assert read_descriptions(output) == read_descriptions(clean)
        assert listing(output.parent) == listing(clean.parent)
        assert names_below(output) == names_below(clean)
    assert num_kills
    return num_stops


def new_record(rng):
    """Ids and texts are few enough to repeat. One text in ten is too long."""
    length = 70 if rng.random() < 0.1 else rng.randint(1, 3)
    return f"{rng.choice(['', 'a/', 'a/b/'])}{rng.randrange(30)}", " ".join(rng.choices(WORDS, k=length))


def edit(records, rng):
    for _ in range(rng.randint(0, 4)):
        first, second = rng.sample(range(len(records)), 2)
        (id, text), (other_id, other_text) = records[first], records[second]
        match rng.choice(["add", "remove", "change", "rename", "swap texts", "shuffle"]):
            case "add":
                records.insert(first, new_record(rng))
            case "remove" if len(records) > 8:
                del records[first]
            case "change":
                records[first] = (id, new_record(rng)[1])
            case "rename":
                records[first] = (new_record(rng)[0], text)
            case "swap texts":
                records[first], records[second] = (id, other_text), (other_id, text)
            case "shuffle":
                rng.shuffle(records)


def damage_unfinished_work(output, rng):
    partial = output.with_name(f"{output.name}.partial")
    files = sorted([*partial.glob("records"), *partial.glob("results/*")])
    for path in rng.sample(files, min(len(files), rng.randint(0, 3))):
        if rng.random() < 0.25:
            path.unlink()
        else:
            damage(path, rng)


def damage(path, rng):
    content = path.read_bytes()
    index = rng.randrange(len(content) or 1)
    flipped = bytes(byte ^ 64 for byte in content[index : index + 1])
    path.write_bytes(rng.choice([b"", content[:index], content[:index] + flipped + content[index + 1 :]]))


def change_output(output, rng):
    """Returns the files that now differ from what the job wrote. A folder may also lose one."""
    if output.is_dir():
        results = [path for path in sorted(output.rglob("*.safetensors")) if path.stat().st_size]
        if len(results) < 3:
            return []
        missing, path = rng.sample(results, 2)
        missing.unlink()
    else:
        path = output
    if rng.random() < 0.3:
        damage(path, rng)
    elif path.suffix == ".h5":
        with h5py.File(path, "a") as file:
            entry = file[rng.choice(list(file))]
            match rng.choice(["centre", "attribute", "dataset"]):
                case "centre":
                    entry["embedding"][...] -= 1
                case "attribute":
                    entry["encoding"].attrs["cluster"] = 3
                case "dataset":
                    entry["queries"] = [1.0]
    elif path.suffix == ".parquet":
        table = pyarrow.parquet.read_table(path)
        pyarrow.parquet.write_table(table.append_column("cluster", table["id"]), path)
    else:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        tensors = safetensors.numpy.load_file(path)
        if rng.random() < 0.5:
            tensors["embedding"] = tensors["embedding"] - 1
        else:
            metadata["cluster"] = "3"
        safetensors.numpy.save_file(tensors, path, metadata)
    return [path]


def names_below(output):
    return {path.relative_to(output) for path in output.rglob("*") if path.is_file()}
