"""Fine-tuning a tiny Llama: its data, its gradient and its adapter's files."""

import io
import json
import sys

import numpy as np
import pytest
from llama_kit import LLAMA, logits_in_numpy, publish
from safetensors.numpy import load_file, save_file
from story_kit import log_softmax

from common.command import Refusal
from common.text import Text
from llama import adapters, chat, conversations, finetune, model
from llama.flags import open_model


def conversation(*contents):
    turns = enumerate(contents)
    return {"messages": [{"role": ["user", "assistant"][n % 2], "content": c} for n, c in turns]}


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


DATA = jsonl(conversation("cat?", "猫", "and?", "no more"), conversation("dog?", "woof\u2028!"))


@pytest.fixture
def llama(tmp_path):
    weights = publish(tmp_path / "base", LLAMA)
    (tmp_path / "data.jsonl").write_text(DATA, "utf-8")
    return *open_model(str(tmp_path / "base")), weights


@pytest.fixture
def tune(llama, call, tmp_path):
    flags = ["--from", llama[0], "--data", tmp_path / "data.jsonl", "--out", tmp_path / "out"]
    return lambda *more: call(finetune.main, *flags, "--bits=4", *more)


def learned(template, example):
    targets = example.padded()[1]
    return template.pieces.inner.decode(targets[targets >= 0].tolist(), False)


def test_only_replies_are_learned(llama):
    examples = conversations.read(Text(DATA), llama[2], 99)
    assert [learned(llama[2], e) for e in examples] == ["猫<end>no more<end>", "woof\u2028!<end>"]
    assert (examples[0].targets[-8:-1] == examples[0].ids[-7:]).all()


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(llama):
    (llama[0] / "chat_template.jinja").write_text(
        "{{ messages | selectattr('role', 'eq', 'user') | list | length }}"
        "{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    examples = conversations.read(Text(DATA), llama[2], 99)
    assert [learned(llama[2], example) for example in examples[:2]] == ["猫;", "no more;"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_data_as_windows_saves_it(llama, tmp_path, encoding):
    (tmp_path / "d").write_text(f"\n{DATA} \n".replace("\n", "\r\n"), encoding)
    got, want = (conversations.read(Text(d), llama[2], 99) for d in (tmp_path / "d", DATA))
    assert [e.targets.tolist() for e in got] == [e.targets.tolist() for e in want]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        (json.dumps([conversation("a", "b")]), "starts a JSON array"),
        ('{"text": "a"}', "not of the form"),
        ('[{"role": "bot", "content": "a"}]', "message 1 has the \"role\" 'bot'"),
        ('[{"role": "user", "content": 3}]', "needs a string"),
        ('[{"role": "user", "content": "a", "weight": 0}]', '"weight"'),
        ('[{"role": "user", "content": "\\ud800"}]', "half of a character"),
        (jsonl(conversation("alone")), "no reply"),
        (jsonl(conversation("a" * 99, "b")), "105 tokens, and --context is 99"),
    ],
)
def test_a_bad_line_is_named(llama, line, message):
    with pytest.raises(Refusal, match=f"line 3: .*{message}"):
        conversations.read(Text(DATA + line), llama[2], 99)


@pytest.mark.parametrize("kept_bytes", [1 << 30, 0], ids=["kept", "recomputed"])
def test_the_loss_and_its_gradient(llama, tmp_path, monkeypatch, kept_bytes):
    folder, sizes, template, weights = llama
    monkeypatch.setattr(finetune, "_KEPT_BYTES", kept_bytes)
    examples, rng = conversations.read(Text(DATA), template, 99), np.random.default_rng(1)
    count = sum(example.count for example in examples)
    adapter = adapters.new(sizes, ["k", "down"], rank=2, alpha=6, seed=0)
    for name in "k", "down":
        adapter.tree[name]["b"][...] = rng.normal(0, 0.1, adapter.tree[name]["b"].shape)

    def saved(tree):
        adapters.save(tmp_path, adapters.Adapters(tree, 2, 6), "base")
        return load_file(tmp_path / adapters.WEIGHTS)

    def loss_in_numpy(tensors):
        merged, total = dict(weights), 0
        for key in (key for key in tensors if "lora_A" in key):
            name = key.removeprefix("base_model.model.").replace("lora_A.", "")
            merged[name] = merged[name] + 3 * tensors[key.replace("_A", "_B")] @ tensors[key]
        for e in examples:
            chosen = log_softmax(logits_in_numpy(LLAMA, merged, e.ids))[
                range(len(e.ids)), e.targets
            ]
            total -= chosen[e.targets >= 0].sum()
        return total / count

    trainer = finetune.Trainer(model.load(folder, sizes, 16, "f32"), adapter)
    for example in examples:
        arguments = trainer.arguments(example, count)
        loss, grads = trainer.library.add_gradient(*arguments, out=arguments[-1])
    tensors, grads = saved(adapter.tree), saved(grads)
    assert loss == pytest.approx(loss_in_numpy(tensors), abs=1e-4)
    for key, w in tensors.items():
        way = rng.normal(0, 1e-5, w.shape)
        rise = loss_in_numpy(tensors | {key: w + way}) - loss_in_numpy(tensors | {key: w - way})
        assert (grads[key] * way).sum() == pytest.approx(rise / 2, rel=0.01, abs=1e-9)


def test_chat_gives_the_replies_that_were_learned(llama, tune, call, tmp_path, monkeypatch):
    status, output, _ = tune("--steps=150", "--rate=0.01")
    assert status == 0 and float(output.split()[-4]) < 0.5
    config = json.loads((tmp_path / "out" / adapters.CONFIG).read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (8, 16, 7)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat?\nand?\n")))
    flags = ["--from", llama[0], "--bits=4", "--adapter", tmp_path / "out", "--argmax"]
    assert call(chat.main, *flags)[1] == "猫\nno more\n"
    assert "has an adapter" in tune()[2]


def test_a_diverged_adapter_is_not_saved(tune, tmp_path):
    status, _, errors = tune("--steps=1", "--rate=1e30")
    assert status == 1 and "lower the --rate" in errors and not (tmp_path / "out").exists()


def test_an_adapter_that_is_far_worse_keeps_the_one_before_it(tune, monkeypatch):
    losses = iter([2.0, 1.0, 4.0])  # All are below that of guessing.
    monkeypatch.setattr(finetune.Trainer, "loss", lambda *_: next(losses))
    status, _, errors = tune("--steps=2", "--save-every=1")
    assert status == 1 and "keeps the adapter of step 1" in errors


KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"use_dora": True}, dict, "use_dora = True"),
        ({"alpha_pattern": {"q_proj": 1}}, dict, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, dict, "init_lora_weights = 'pissa'"),
        ({"r": 3}, dict, "a rank of 3 need"),
        ({}, lambda t: t | {"base_model.model.lm_head.weight": t[KEY]}, "tensor .*lm_head"),
        ({}, lambda t: {key: t[key] for key in t if key != KEY}, f"lacks {KEY}"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(llama, tmp_path, settings, change, message):
    adapters.save(tmp_path, adapters.new(llama[1], ["q"], 4, 8, 0), "base")
    config, weights = tmp_path / adapters.CONFIG, tmp_path / adapters.WEIGHTS
    usual = json.loads(config.read_text()) | {"use_rslora": True, "use_dora": False}
    config.write_text(json.dumps(usual))
    assert adapters.load(tmp_path, llama[1]).scale == 4
    config.write_text(json.dumps(usual | settings))
    save_file(change(load_file(weights)), weights)
    with pytest.raises(Refusal, match=message):
        adapters.load(tmp_path, llama[1])
