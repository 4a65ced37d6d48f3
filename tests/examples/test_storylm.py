"""Training, resuming and sampling a tiny StoryLM, alone and over MPI."""

import math
import os
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from kit import ROOT, command, same
from sampling import long_case
from story_kit import (
    FLAGS,
    FOLDER,
    RECIPE,
    SIZES,
    STEPS,
    TEXT,
    forward,
    last_loss,
    leaves,
    log_softmax,
    saved,
    script,
    train_main,
)

import kina
from common import runs
from common.arrays import zeros
from common.command import Refusal
from storylm import checkpoint, sample, stories
from storylm import train as train_module
from storylm.model import build
from storylm.trainer import Trainer

CONTEXT, WIDTH, VOCAB = SIZES["context"], SIZES["width"], SIZES["vocab"]


@pytest.fixture
def model(trained):
    return checkpoint.open_model(str(trained[0]))


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


# Training


def test_a_run_learns_and_reports(trained):
    folder, result = trained
    losses = saved(folder)["losses"]
    assert len(losses) == STEPS and losses[0] == pytest.approx(math.log(VOCAB), abs=0.1)
    assert last_loss(result) < 0.5 and "tokens/s" in result.stderr and "猫が寝る" in result.stdout
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_validation_is_over_the_whole_last_tenth(trained, model):
    tokens = model.tokenizer.encode(TEXT[len(TEXT) * 9 // 10 :])
    losses = []
    for start in range(0, len(tokens) - 1, CONTEXT):
        row = tokens[start : start + CONTEXT + 1]
        losses += [*-log_softmax(forward(model, row[:-1]))[range(len(row) - 1), row[1:]]]
    assert last_loss(trained[1]) == pytest.approx(np.mean(losses), abs=1e-4)


def test_initial_weights():
    weights = leaves(build(["init"], **SIZES).init(np.zeros(2, np.uint32)))
    for name, w in weights.items():
        if name.endswith((".b", ".bias", ".gain")):
            assert (w == name.endswith(".gain")).all()
        else:
            scale = 0.01 if name.endswith(("out.w", "down.w")) else 0.02
            assert w.std() == pytest.approx(scale, rel=0.2)
    assert len({w.flat[0] for name, w in weights.items() if name.endswith(".w")}) == 4


@pytest.mark.parametrize(("step", "rate"), [(0, 0.01), (9, 0.1), (60, 0.055), (110, 0.01)])
def test_the_update_is_clipped_adamw_on_a_schedule(model, step, rate):
    library = build(["update"], **SIZES)
    state = zeros(library.update.parameters["state"]) | {"step": step}
    schedule = {"peak": 0.1, "warmup": 10, "steps": 110}
    # The weights serve as their own gradient.
    params, state = library.update(model.params, state, model.params, schedule)
    norm = math.sqrt(sum((w**2).sum() for w in leaves(model.params).values()))
    for name, w in leaves(model.params).items():
        m, v = 0.1 * w / norm, 0.01 * (w / norm) ** 2
        change = m / (1 - 0.9 ** (step + 1)) / (np.sqrt(v / (1 - 0.99 ** (step + 1))) + 1e-8)
        decay = 0.1 * name.endswith((".w", ".tokens", ".positions"))
        same(leaves(state["m"])[name], m, 1e-5)
        same(leaves(params)[name], w - rate * (change + decay * w), 1e-4, 1e-6)


def two_ranks(*words):
    # This launcher and these transports open no port. The launcher passes on only ASCII.
    offline = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm", "PYTHONIOENCODING": "ascii"}
    launcher = ["mpiexec.gforker", "-n", 2, sys.executable]
    return command(*launcher, *words, env=offline | {"MPIEXEC_TIMEOUT": 900})


def test_two_ranks_and_accumulation_match_one_process(text, tmp_path, call):
    flags = ["--text", text, *FLAGS, "--steps=20", "--warmup=2"]
    _, alone, _ = call(train_main, *flags, "--out", tmp_path / "one")
    two = two_ranks(FOLDER / "train.py", *flags, "--out", tmp_path / "two", "--accumulate=2")
    same(saved(tmp_path / "two"), saved(tmp_path / "one"), 1e-4, 2e-5)
    assert two.stdout.count("validation loss") == 1
    assert last_loss(two) == pytest.approx(float(alone.split()[-1]), abs=2e-4)


@long_case
def test_bf16_on_two_gpus_follows_the_host(text, tmp_path, call, monkeypatch):
    monkeypatch.setenv("KINA_GPU_TILES", "0")  # each rank would wait for Triton and the emulator
    flags = ["--text", text, *FLAGS, "--steps=6", "--warmup=2", "--rate=0.01", "--validate=32"]
    _, alone, _ = call(train_main, *flags, "--out", tmp_path / "host")
    on_gpus = [ROOT / "tests/examples/on_stand_in.py", FOLDER / "train.py", "--device"]
    two = two_ranks(*on_gpus, *flags, "--precision=bf16", "--out", tmp_path / "gpus")
    got, want = saved(tmp_path / "gpus")["losses"], saved(tmp_path / "host")["losses"]
    assert 1e-6 < abs(got - want).max() < 0.01 and want[0] - want[-1] > 0.5
    assert last_loss(two) == pytest.approx(float(alone.split()[-1]), abs=0.01)


def test_the_stories_are_always_the_same():
    text = stories.text(50)
    assert text == stories.text(50) and len(set(text.splitlines())) == 50
    assert not set(text) & set("<>{}|")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--heads=3"], "--heads 3 does not divide --width 128"),
        (["--accumulate=5"], "--accumulate 5 does not divide 12"),
        (["--context=5000"], "too short"),
        (["--text=absent.txt"], "absent.txt: No such file"),
        (["--from=./absent"], "there is no folder ./absent"),
    ],
)
def test_a_refused_run_writes_nothing(text, tmp_path, call, flags, message):
    status, _, errors = call(train_main, "--text", text, "--out", tmp_path / "run", *flags)
    assert status == 1 and message in errors and not (tmp_path / "run").exists()


def test_divergence_is_an_error(text, tmp_path, call):
    status, _, errors = call(train_main, "--text", text, "--out", tmp_path, *FLAGS, "--rate=1e30")
    assert status == 1 and "lower the --rate" in errors and not os.listdir(tmp_path)


@pytest.mark.parametrize("rate", ["1e4", "1e30"])
def test_diverged_weights_never_replace_a_checkpoint(copy, text, call, rate):
    """The last step's loss is fine, since it is that of the weights before the update."""
    run = checkpoint.load(copy / checkpoint.NAME)
    run.settings["steps"] += 1
    checkpoint.save(copy, run)
    before, flags = saved(copy), ["--text", text, "--out", copy, "--resume"]
    status, _, errors = call(train_main, *flags, "--rate", rate)
    assert status == 1 and "lower the --rate" in errors and f"of step {STEPS}" in errors
    assert f"--resume --out {copy} " in errors
    same(saved(copy), before)
    assert call(train_main, *flags, "--rate=1e-3")[0] == 0
    assert len(saved(copy)["losses"]) == STEPS + 1


def test_weights_that_are_worse_than_guessing_have_diverged(copy, text, call, monkeypatch):
    run = checkpoint.load(copy / checkpoint.NAME)
    run.settings["steps"] += 1
    checkpoint.save(copy, run)
    monkeypatch.setattr(Trainer, "_score", lambda *_: (1.3 * np.log(257), 1))
    assert "have diverged" in call(train_main, "--text", text, "--out", copy, "--resume")[2]


# Checkpoints


def test_format_1_is_resumed(trained, copy, text, call):
    tree, metadata = kina.load_tree(copy / checkpoint.NAME)
    settings = metadata["settings"].replace(', "precision": "f32"', "")
    assert settings != metadata["settings"]
    older = metadata | {"storylm.format": "1", "settings": settings}
    kina.save_tree(copy / checkpoint.NAME, tree, older)
    assert call(train_main, "--text", text, "--out", copy, "--resume")[1] == trained[1].stdout


def test_resuming_after_kills_gives_the_same_bits(trained, tmp_path):
    text, folder = tmp_path / "windows.txt", tmp_path / "run"
    text.write_text(TEXT, "utf-8-sig", newline="\r\n")
    flags = ["--text", text, "--out", folder, "--resume"]
    done = 0
    for delay in 0, 0.01:
        words = [sys.executable, FOLDER / "train.py", *flags, *RECIPE, "--save-every=1"]
        with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
            while not (folder / checkpoint.NAME).exists() or len(saved(folder)["losses"]) == done:
                assert process.poll() is None
                time.sleep(0.005)
            time.sleep(delay)
            process.kill()
        done = len(saved(folder)["losses"])
        assert done < STEPS
    result = script("train.py", *flags, env={"KINA_NUM_THREADS": 3})
    assert f"Resuming at step {done}" in result.stderr and result.stdout == trained[1].stdout
    same(saved(folder), saved(trained[0]))
    assert sorted(os.listdir(folder)) == [checkpoint.NAME, "loss.png"]


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def newer(path):
    tree, metadata = kina.load_tree(path)
    kina.save_tree(path, tree, metadata | {"storylm.format": "3"})


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (rewrite(lambda data: data[:-9]), ["--resume"], "damaged"),
        (rewrite(lambda data: b""), ["--resume"], "damaged"),
        (rewrite(lambda d: d[:-99] + bytes([d[-99] ^ 1]) + d[-98:]), ["--resume"], "damaged"),
        (lambda path: kina.save_tree(path, {"w": np.ones(2)}), ["--resume"], "not a StoryLM"),
        (newer, ["--resume"], "is of format 3"),
        (lambda path: None, ["--resume", "--width=32"], "--width 16, not 32"),
        (lambda path: None, ["--resume", "--text", __file__], "another text"),
        (lambda path: None, [], "pass --resume"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_left_as_it_is(copy, text, call, damage, flags, message):
    path = copy / checkpoint.NAME
    damage(path)
    before = path.read_bytes()
    status, _, errors = call(train_main, "--text", text, "--out", copy, *flags)
    assert status == 1 and message in errors and path.read_bytes() == before


def test_two_runs_cannot_share_a_folder(copy, text, call):
    with runs.claimed(copy):
        status, _, errors = call(train_main, "--text", text, "--out", copy, "--resume")
    assert status == 1 and "another run" in errors


def test_a_run_has_its_folder_before_it_loads_anything(text, tmp_path, call, monkeypatch):
    prepare, others = train_module.prepare, []

    def prepare_while_another_starts(*arguments):
        with runs.claimed(None) as other:
            others.append(other)
        with pytest.raises(Refusal, match="another run"), runs.claimed(Path("runs/1")):
            pass
        return prepare(*arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train_module, "prepare", prepare_while_another_starts)
    assert call(train_main, "--text", text, *FLAGS, "--steps=1")[0] == 0
    assert others == [Path("runs/2")] and os.listdir("runs") == ["1"]


# Sampling


def test_cached_decoding_equals_the_full_forward_pass(model):
    tokens = model.tokenizer.encode("the café")
    decode = build(["decode"], **SIZES).decode
    cache, logits = results = zeros(decode.result)
    for at, want in enumerate(forward(model, tokens)):
        decode(model.params, cache, tokens[at], at, out=results)
        same(logits, want, atol=1e-4)


@pytest.mark.parametrize("prompt", ["", "th", "the café is open.\nब"])
def test_greedy_text_goes_on_past_the_context(model, prompt):
    seen = [*model.tokenizer.encode(prompt or "\n")[-CONTEXT:]]
    for token in islice(model.generate(model.tokenizer.encode(prompt), 0), 3 * CONTEXT):
        assert token == forward(model, seen)[-1].argmax()
        seen = [*seen, token] if len(seen) < CONTEXT else [*seen, token][-CONTEXT // 2 :]


@pytest.mark.parametrize(("top", "want"), [(0, [0.1, 0.2, 0.7]), (2, [0, 2 / 9, 7 / 9])])
def test_temperature_and_top_k_give_the_right_frequencies(top, want):
    pick, key = build(["pick"], vocab=VOCAB, top=top).pick, np.zeros(2, np.uint32)
    logits = np.full(VOCAB, -99, np.float32)
    logits[5:8] = 2 * np.log([0.1, 0.2, 0.7])
    counts = np.bincount([pick(logits, key, n, 2.0) for n in range(4000)])
    np.testing.assert_allclose(counts[5:] / 4000, want, atol=0.025)
    assert pick(logits, key, 0, 0.0) == pick(logits, key, 0, 1e-44) == 7


def test_the_sample_command(trained, call):
    def sampled(*flags):
        return call(sample.main, "--from", trained[0], "--prompt=cafe\u0301", "--tokens=40", *flags)

    assert sampled("--argmax")[1].startswith("café is open.\nबिल्ली सो.\n")
    first, again, other = (sampled("--temperature=9", f"--seed={n}")[1] for n in (1, 1, 2))
    assert first == again != other and len(first) == len("café\n") + 40
    assert sampled("--temperature=9", "--seed=1", "--top-k=2")[1] != first
    assert sampled("--prompt=Z") == (1, "", "error: the model has no token for 'Z'\n")
