"""Loading tiny Llamas, and chatting with them from Python and from C."""

import io
import json
import re
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from kit import ROOT, command, needs
from llama_kit import LLAMA, QWEN, greedy_in_numpy, logits_in_numpy, publish
from safetensors.numpy import load_file, save_file
from sampling import long_case
from tokenizers import Tokenizer, decoders, models

import kina
from common.command import Refusal
from common.tokens import Pieces
from llama import architecture, chat, model
from llama.c import export
from llama.flags import open_model

TOKENS = np.random.default_rng(0).integers(0, 256, 150).tolist()


@pytest.fixture
def llama(tmp_path):
    return tmp_path, publish(tmp_path, LLAMA)


@pytest.fixture
def ask(llama, call, monkeypatch):
    def ask(*flags, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return call(chat.main, "--from", llama[0], "--bits=32", "--tokens=6", *flags)

    return ask


def decoder_of(folder, bits):
    loaded = model.load(folder, architecture.Architecture(folder), bits)
    return model.Decoder(loaded, 160, model.Sampler(0))


def reply_in_numpy(llama, text):
    pieces = open_model(str(llama[0]))[2].pieces
    return pieces.inner.decode(greedy_in_numpy(LLAMA, llama[1], pieces.encode(text), 6))


@pytest.mark.parametrize("config", [LLAMA, QWEN], ids=["llama", "qwen2"])
def test_logits_of_any_length_and_through_the_cache(tmp_path, config, monkeypatch):
    monkeypatch.setitem(model._LENGTHS, "host", range(75, 0, -1))
    weights, other = publish(tmp_path, config), [*TOKENS[:40], 1, 2, 3]
    want, decoder = logits_in_numpy(config, weights, TOKENS), decoder_of(tmp_path, 32)
    for length, new in (70, 70), (71, 1), (150, 79), (150, 1), (9, 1):
        np.testing.assert_allclose(decoder.read(TOKENS[:length]), want[length - 1], atol=1e-4)
        assert decoder.reading.tokens == new
    decoder.read(TOKENS)
    want = logits_in_numpy(config, weights, other)[-1]
    np.testing.assert_allclose(decoder.read(other), want, atol=1e-4)
    assert len(decoder._library.read._specialiser.builds) == 1


def restored(w, bits):
    """A matrix as it is after rounding to `bits`, in blocks of 32."""
    if w.ndim == 1 or bits == 16:
        return w
    blocks = w.reshape(-1, 32)
    largest = np.take_along_axis(blocks, abs(blocks).argmax(1, keepdims=True), 1)
    step, most = (abs(largest) / 127, 127) if bits == 8 else (largest / -8, 7)
    return (np.floor(blocks / step + 0.5).clip(max=most) * step).reshape(w.shape)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_fewer_bits_differ_only_by_rounding(llama, bits):
    weights = {name: restored(w, bits) for name, w in llama[1].items()}
    want = logits_in_numpy(LLAMA, weights, TOKENS[:30])[-1]
    got = decoder_of(llama[0], bits).read(TOKENS[:30])
    assert 1e-4 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.08
    assert (got != got.astype(ml_dtypes.bfloat16)).mean() > 0.9  # The logits are not rounded.


@pytest.mark.parametrize(
    ("cuts", "want"),
    [((0, 1, 0), [0.1, 0.2, 0.7]), ((2, 0.9, 0), [0, 2 / 9, 7 / 9]), ((0, 0.8, 0.3), [0, 0, 1])],
)
def test_the_sampler(cuts, want):
    pick, key = kina.jit(model.SOURCE).pick, np.zeros(2, np.uint32)
    logits = np.float32([-99, *2 * np.log([0.1, 0.2, 0.7])])
    counts = np.bincount([pick(logits, key, n, 2.0, *cuts) for n in range(3000)])
    np.testing.assert_allclose(counts[1:] / 3000, want, atol=0.025)
    assert pick(logits, key, 0, 0.0, *cuts) == 3
    assert pick(logits * np.nan, key, 0, 0.0, *cuts) == -1


def test_a_prompt_and_raw_text(llama, ask):
    status, output, errors = ask("--argmax", "--prompt=hi", "--system=be")
    assert (status, output) == (0, reply_in_numpy(llama, "s:be<end>u:hi<end>a:") + "\n")
    assert re.search(r"wrote 6 tokens, [\d,.]+ tokens/s", errors)
    assert (
        ask("--argmax", "--raw", "--prompt=-", typed="hi")[1]
        == f"hi{reply_in_numpy(llama, 'hi')}\n"
    )
    first, again, other = (ask("--prompt=hi", f"--seed={n}")[1] for n in (1, 1, 2))
    assert first == again != other


@long_case
def test_on_the_gpu(llama):
    script = [ROOT / "tests/examples/on_stand_in.py", ROOT / "examples/llama/chat.py", "--device"]
    flags = ["--from", llama[0], "--bits=32", "--tokens=6", "--argmax", "--top-p=1"]
    output = command(sys.executable, *script, *flags, "--prompt=hello").stdout  # 8 + 1 + 1 tokens
    assert output == reply_in_numpy(llama, "u:hello<end>a:") + "\n"


def test_a_conversation_remembers(llama, ask):
    first = reply_in_numpy(llama, "u:one<end>a:")
    second = reply_in_numpy(llama, f"u:one<end>a:{first}<end>u:two<end>a:")
    assert ask("--argmax", typed="one\r\n\ntwo")[1] == f"{first}\n{second}\n"


def test_a_reply_ends_at_a_stop_token_or_a_full_context(llama, ask):
    assert "context of 160 tokens is full" in ask("--argmax", "--raw", "--prompt", "x" * 157)[2]
    status, _, errors = ask("--raw", "--prompt", "x" * 99, "--context=50")
    assert status == 1 and "99 tokens" in errors and "--context may be up to 160" in errors
    prompt = open_model(str(llama[0]))[2].raw("hi")
    advice = {"eos_token_id": [3, *greedy_in_numpy(LLAMA, llama[1], prompt, 1)]}
    (llama[0] / "generation_config.json").write_text(json.dumps(advice))
    assert ask("--argmax", "--raw", "--prompt=hi")[1] == "hi\n"


def test_a_full_context_drops_its_oldest_turns_and_clear_drops_all(llama, ask):
    first, long = reply_in_numpy(llama, "u:one<end>a:"), "x" * 135
    _, output, errors = ask("--argmax", typed=f"{long}\none\n/clear\none")
    assert "dropped its 2 oldest turns" in errors and "tokens is full" not in errors
    assert output.endswith(f"\n{first}\n") and errors.count("wrote 6 tokens") == 3


def test_the_repetition_penalty_covers_the_prompt_and_the_reply(llama, ask):
    (llama[0] / "generation_config.json").write_text('{"repetition_penalty":0.5,"num_beams":1}')
    pieces = open_model(str(llama[0]))[2].pieces
    tokens = pieces.encode("u:hi<end>a:").tolist()
    for _ in range(6):
        z = logits_in_numpy(LLAMA, llama[1], tokens)[-1]
        z[tokens] = np.where(z[tokens] < 0, z[tokens] * 0.5, z[tokens] / 0.5)
        tokens.append(int(z.argmax()))
    want, plain = pieces.inner.decode(tokens[-6:]), reply_in_numpy(llama, "u:hi<end>a:")
    assert ask("--argmax", "--prompt=hi")[1] == f"{want}\n" != f"{plain}\n"
    assert ask("--argmax", "--prompt=hi", "--repetition-penalty=1")[1] == f"{plain}\n"


def test_a_reply_ends_where_a_template_of_plain_text_ends_a_turn():
    assert "".join(chat.until("\nUser:", ["a\n", "Us", "age\nU", "ser: b", "c"])) == "a\nUsage"
    assert [*chat.until("", ["a", "b"])] == ["a", "b", ""]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers = [1, 0]"),
        ({"sliding_window": 8}, "sliding_window = 8"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, "mscale = 1"),
        (QWEN | {"max_window_layers": 1}, "max_window_layers = 1"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"attention_bias": True}, "needs layers.0.self_attn.k_proj.bias"),
        ({"tie_word_embeddings": False}, "needs lm_head.weight"),
        ({"num_hidden_layers": 1}, "has the tensor layers.1."),
        ({"intermediate_size": 32}, "_proj.weight of shape"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(llama, ask, change, message):
    (llama[0] / "config.json").write_text(json.dumps(LLAMA | change))
    status, _, errors = ask("--prompt=hi")
    assert status == 1 and message in errors


def test_a_head_that_differs_is_used_although_the_config_ties_it(llama):
    folder, weights = llama
    tensors = load_file(folder / "model-0.safetensors") | load_file(folder / "model-1.safetensors")
    for sign in 1, -1:
        head = (sign * weights["model.embed_tokens.weight"]).astype(np.float32)
        save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors")
        assert ("head" in model.load(folder, architecture.Architecture(folder), 32).weights) == (
            sign < 0
        )


@pytest.mark.parametrize(
    ("scaling", "slowed", "scale"),
    [
        # The frequencies 1, 0.1, 0.01 and 0.001 turn 40, 4, 0.4 and 0.04 times in 251 positions.
        ({"rope_type": "llama3", "low_freq_factor": 2, "high_freq_factor": 6}, [0, 0.5, 1, 1], 1),
        ({"rope_type": "yarn"}, [0, 0.5, 1, 1], (1 + 0.1 * np.log(4)) ** 2),
    ],
)
def test_scaled_rotary_positions(tmp_path, scaling, slowed, scale):
    scaling = scaling | {"factor": 4, "original_max_position_embeddings": 251}
    (tmp_path / "config.json").write_text(
        json.dumps(LLAMA | {"head_dim": 8, "rope_scaling": scaling})
    )
    sizes, want = (
        architecture.Architecture(tmp_path),
        0.1 ** np.arange(4) * (1 - 0.75 * np.array(slowed)),
    )
    np.testing.assert_allclose(sizes.frequencies, want, rtol=3e-3)
    assert sizes.scale == pytest.approx(scale / np.sqrt(8))


def test_templates(llama):
    folder, messages = llama[0], [{"role": "user", "content": "é"}]
    for source, want in [
        ("{{ messages[0] | tojson }}{{ eos_token }}", '{"role": "user", "content": "é"}<end>'),
        ("{{ raise_exception('no system') }}", "failed: no system"),
        ("{{ messages.append(1) }}", "failed: .*unsafe"),
        ("{% if %}", "failed: Expected an expression"),
        ("", "no chat template"),
    ]:
        (folder / "chat_template.jinja").write_text(source, "utf-8")
        try:
            assert open_model(str(folder))[2].render(messages) == want
        except Refusal as error:
            assert re.search(want, str(error))


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    names = ["▁a", "▁b", "<0xC3>", "<0xA9>", "<0x0A>"]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    pieces = Pieces(tokenizer)
    assert "".join(pieces.stream([1, 2, 3])) == " bé"
    assert "".join(pieces.stream([0, 4, 2, 1, 99, 2], is_start=True)) == "a\n\ufffd b\ufffd"


def test_the_c_program(llama, call, tmp_path_factory):
    needs("make")
    ignored = shutil.ignore_patterns("*.bin", "*.so", "decode")
    copy = tmp_path_factory.mktemp("c") / "llama"
    c = shutil.copytree(ROOT / "examples" / "llama", copy, ignore=ignored) / "c"
    assert call(export.main, "--from", llama[0], "--bits=32", "--out", c)[0] == 0
    assert "warning" not in command("make", cwd=c).stderr
    prompt = call(export.main, "--from", llama[0], "--prompt=hi")[1].split()
    output = subprocess.check_output([c / "decode", c / "weights.bin", "6", *prompt])
    assert output.decode(errors="replace") == reply_in_numpy(llama, "u:hi<end>a:") + "\n"
    needed = re.findall(r"(lib\w+)\.so\S* =>", command("ldd", c / "decode").stdout)
    assert {"libllama", "libc"} <= set(needed) <= {"libllama", "libc", "libm", "libpthread"}

    (c / "other").write_bytes(bytes((c / "weights.bin").stat().st_size))
    for words, message in [
        (["other", 1, 1], "not the file"),
        (["decode.c", 1, 1], "not the file"),
        (["weights.bin", 1, 260], "not one of the model's tokens"),
        (["weights.bin", 160, 1], "fits the context"),
    ]:
        result = command(c / "decode", *words, cwd=c, check=False)
        assert result.returncode == 1 and message in result.stderr


@pytest.mark.parametrize(
    "advice", [{"do_sample": False, "temperature": 9}, {"top_p": 0, "top_k": -1}]
)
def test_a_model_may_advise_the_likeliest_token(llama, ask, advice):
    (llama[0] / "generation_config.json").write_text(json.dumps(advice))
    assert ask("--prompt=hi")[1] == reply_in_numpy(llama, "u:hi<end>a:") + "\n"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("generation_config.json", b'{"temperature": NaN}', "nan, but it must be a number from 0"),
        ("generation_config.json", b'{"top_p": 90}', "90, but it must be a number from 0 to 1"),
        ("generation_config.json", b'{"top_k": true}', "True, but it must be a whole number"),
        ("generation_config.json", b'{"eos_token_id": ["2"]}', "id is a whole number"),
        ("generation_config.json", b'{"top_k": 1,}', "not valid JSON"),
        ("generation_config.json", b'{"num_beams": 4}', "num_beams = 4"),
        ("generation_config.json", b'{"forced_eos_token_id": 0}', "forced_eos_token_id = 0"),
        ("generation_config.json", b'{"stop_strings": ["a"]}', "stop_strings = ['a']"),
        ("generation_config.json", b'{"presence_penalty": 1}', "presence_penalty = 1"),
        ("tokenizer_config.json", b'{"chat_template": ["a"]}', "cannot read the tokenizer"),
        ("chat_template.jinja", b"caf\xe9", "chat_template.jinja is not UTF-8"),
    ],
)
def test_a_bad_setting_is_named(llama, ask, name, data, message):
    (llama[0] / name).write_bytes(data)
    status, _, errors = ask("--prompt=hi")
    assert status == 1 and message in errors


def test_a_template_beside_an_adapter_is_used(llama, tmp_path_factory):
    def prompt():
        return open_model(str(llama[0]), adapter)[2].render([{"role": "user", "content": "a"}])

    adapter = tmp_path_factory.mktemp("adapter")
    (llama[0] / "chat_template.jinja").write_text("base")
    assert prompt() == "base"
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "older"}', "utf-8-sig")
    assert prompt() == "older"
    (adapter / "chat_template.jinja").write_text("newer\r\nfile", "utf-8-sig")
    assert prompt() == "newer\nfile"


def test_a_command_needs_no_pytorch_and_an_import_changes_nothing(llama):
    check = f"""import sys
sys.path.append({str(ROOT / "examples")!r})
before = [*sys.path], sys.excepthook
from llama import chat, finetune
from storylm import sample, train
from vision import classify
assert before == (sys.path, sys.excepthook) and "torch" not in sys.modules
assert chat.command.start(lambda: chat.open_model({str(llama[0])!r})) == 0
assert not sys.modules["torch"]"""
    assert command(sys.executable, "-c", check).stderr == ""


def test_utf16_on_standard_input_is_refused(ask):
    assert "prompt is not valid" in ask("--prompt=-", typed="h\0i\0")[2]
