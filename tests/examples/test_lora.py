"""Fine-tuning a tiny Llama: its data, its gradient and its adapter's files."""

import io
import json
import sys
from itertools import groupby
from operator import itemgetter

import numpy as np
import pytest
from llama_kit import END, LLAMA, TEMPLATE, logits_in_numpy, publish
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
SYSTEM = {"role": "system", "content": "s"}
ASK, REPLY = conversation("q", "r")["messages"]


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
    targets = example.targets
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
    assert marked(llama, DATA).startswith("1cat?;[猫;]|2cat?;猫;and?;[no more;]|")


def marked(llama, data, template=None):
    """The text of each example, with what is learned in brackets."""
    if template:
        (llama[0] / "chat_template.jinja").write_text(template)
    template, texts = open_model(str(llama[0]))[2], []
    for ids, targets in conversations.read(Text(data), template, 160):
        tokens = zip([*ids, targets[-1]], [False, *(targets >= 0)], strict=True)
        for is_learned, run in groupby(tokens, itemgetter(1)):
            text = template.pieces.inner.decode([token for token, _ in run], False)
            texts.append(f"[{text}]" if is_learned else text)
        texts.append("|")
    return "".join(texts[:-1]).replace("<end>", "$")


SHAREGPT = [{"from": "human", "value": "q", "weight": 0.0}, {"from": "gpt", "value": "r"}]
PARTS = [{"type": "text", "text": "q"}, {"type": "text", "text": "!"}]


@pytest.mark.parametrize(
    ("data", "want"),
    [
        ([{"messages": [ASK, REPLY], "id": 3}, [ASK, REPLY]], "u:q$a:[r$]|u:q$a:[r$]"),
        ({"conversations": SHAREGPT, "system": "s", "tools": ""}, "s:s$u:q$a:[r$]"),
        ({"messages": [SYSTEM, ASK, REPLY], "system": "s", "prompt": "q"}, "s:s$u:q$a:[r$]"),
        ({"instruction": "q", "input": "i", "output": "r"}, "u:q\n\ni$a:[r$]"),
        ({"instruction": "q", "output": "r", "history": [["a", "b"]]}, "u:a$a:[b$]u:q$a:[r$]"),
        ({"prompt": "q", "completion": "r", "messages": None}, "u:q$a:[r$]"),
        ({"prompt": [ASK, REPLY, ASK], "completion": [REPLY]}, "u:q$a:r$u:q$a:[r$]"),
        ([ASK, REPLY | {"weight": 0}, ASK, REPLY | {"tool_calls": None}], "u:q$a:r$u:q$a:[r$]"),
        (conversation(PARTS, "r"), "u:q!$a:[r$]"),
    ],
)
def test_each_layout(llama, data, want):
    assert marked(llama, json.dumps(data, indent=1)) == want


def test_tools_and_their_calls(llama):
    calls = "(m.content or m.tool_calls[0].function.arguments.x)"
    template = "{{ tools[0].name if tools }};" + TEMPLATE.replace("m.content", calls)
    function = {"name": "f", "arguments": '{"x": "y"}'}
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    result = {"from": "observation", "value": "o"}
    for turn in call, {"from": "function_call", "value": json.dumps(function)}:
        record = {"tools": '[{"name": "f"}]', "messages": [ASK, turn, result, REPLY]}
        assert marked(llama, jsonl(record), template) == "f;u:q$a:[y$]t:o$a:[r$]"


EACH = "{% for m in messages %}"
THINKING = TEMPLATE.replace("m.content", "m.content.split('</t>')[-1]")
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}({{ messages[0].content if loop.last }}"
    "{{ m.content }}){% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "want", "stop"),
    [
        (
            THINKING.replace("a:{%", "a:<t>\n{%"),
            "s:s$u:q$a:<t>\n[x</t>r$]|s:s$u:q$a:r$u:q$a:<t>\n[r$]",
            "",
        ),
        (THINKING, "s:s$u:q$a:[<t>x</t>r$]|s:s$u:q$a:r$u:q$a:[r$]", ""),
        (MOVING, "(sq)[ <t>x</t>r$]|(q) <t>x</t>r$(sq)[ r$]", ""),
        (TEMPLATE.replace("add_generation_prompt", "true"), "s:s$u:q$a:[<t>x</t>r$]u:q$a:[r$]", ""),
        (
            EACH + "#{{ m.role[0] }} {{ m.content }}\n{% endfor %}#a ",
            "#s s\n#u q\n#a [<t>x</t>r\n]#u q\n#a [r\n]",
            "\n#u",
        ),
    ],
    ids=["opens a thought", "drops a thought", "moves the system", "always opens", "plain text"],
)
def test_the_loss_covers_only_the_replies(llama, template, want, stop):
    thought = REPLY | {"content": "<t>x</t>r"}
    assert marked(llama, jsonl([SYSTEM, ASK, thought, ASK, REPLY]), template) == want
    end = open_model(str(llama[0]))[2].turn_end
    assert (end.text, end.tokens) == (stop, set() if stop else {END})


def test_a_system_text_that_the_template_leaves_out_is_refused(llama):
    template = TEMPLATE.replace("messages", "messages if m.role != 'system'")
    with pytest.raises(Refusal, match='"system", which'):
        marked(llama, jsonl([SYSTEM, ASK, REPLY]), template)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_data_as_windows_saves_it(llama, tmp_path, encoding):
    (tmp_path / "d").write_text(f"\n{DATA} \n".replace("\n", "\r\n"), encoding)
    got, want = (conversations.read(Text(d), llama[2], 99) for d in (tmp_path / "d", DATA))
    assert [e.targets.tolist() for e in got] == [e.targets.tolist() for e in want]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON"),
        ('{"text": "a"}', "ShareGPT, Alpaca"),
        ('[{"role": "bot", "content": "a"}]', "message 1 has the \"role\" 'bot'"),
        ('[{"role": "user", "content": 3}]', "needs a string"),
        ('[{"role": "user", "content": "a", "weight": 0.5}]', '"weight"'),
        ('[{"role": "user", "content": "\\ud800"}]', "surrogate"),
        (jsonl(conversation("alone")), "no reply"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', '"chosen"'),
        (jsonl(conversation("a", "b") | {"label": False}), '"label"'),
        (jsonl(conversation("a", "b") | {"input": "c"}), '"input"'),
        (jsonl(conversation([{"type": "image"}], "b")), "such as an image"),
        (jsonl(conversation("a", "b") | {"tools": [{}]}), '"tools", which .* leaves out'),
        (jsonl([ASK, REPLY | {"reasoning_content": "c"}]), '"reasoning_content", which'),
        (jsonl([ASK, REPLY | {"tool_calls": [{"name": "f"}]}]), '"tool_calls", which'),
        (jsonl({"system": "t", "messages": [SYSTEM, ASK, REPLY]}), "another system message"),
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
    for length in 1, 257:  # The logits are made for 256 tokens at a time.
        examples.append(conversations.Example(*rng.integers(0, 256, (2, length), np.int32)))
    count = sum(example.learned for example in examples)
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

    # The lengths that a GPU would get, on the host.
    monkeypatch.setattr(finetune, "place", lambda tree, _: tree)
    trainer._placement = "device"
    for example, length in zip(examples, (64, 64, 64, 512), strict=True):
        arguments = trainer.arguments(example, count)
        assert len(arguments[3]) == length
        trainer.library.add_gradient(*arguments, out=arguments[-1])
    assert loss == pytest.approx(2 * loss_in_numpy(tensors), abs=2e-4)
    assert len(trainer.library.add_gradient._specialiser.builds) == 1


def test_chat_gives_the_replies_that_were_learned(llama, tune, call, tmp_path, monkeypatch):
    status, output, _ = tune("--steps=100", "--rate=0.01")
    assert status == 0 and float(output.split()[-4]) < 0.5
    config = json.loads((tmp_path / "out" / adapters.CONFIG).read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (8, 16, 7)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat?\nand?\n")))
    flags = ["--from", llama[0], "--bits=4", "--adapter", tmp_path / "out", "--argmax"]
    assert call(chat.main, *flags)[1] == "猫\nno more\n"
    assert "has an adapter" in tune()[2]


@pytest.mark.parametrize("name", ["adapter_model.bin", adapters.CONFIG, "chat_template.jinja"])
def test_another_adapter_is_left_as_it_is(tune, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert name in tune()[2] and [p.read_text() for p in (tmp_path / "out").iterdir()] == ["mine"]


def test_an_adapter_keeps_the_template_of_the_one_that_it_started_from(llama, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("mine")
    (out := tmp_path / "out").mkdir()
    adapters.save(out, adapters.new(llama[1], ["q"], 4, 8, 0), "base", origin=tmp_path)
    assert open_model(str(llama[0]), out)[2].render([ASK]) == "mine"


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
