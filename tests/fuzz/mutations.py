"""Damaged sources. Each must get a diagnostic or compile, and must not take long over it."""

import random
import re
import signal
import traceback
from contextlib import contextmanager, suppress
from functools import cache

from kit import ROOT

import kina
from fuzz import differential
from kina import frontend
from kina.backend.toolchain import find_toolchain
from kina.compiler.pipeline import lower
from kina.compiler.request import Request
from kina.compiler.stages import compiling
from kina.frontend.builtins import BUILTINS
from kina.targets.cpu.processors import find_processor

_TOKEN = re.compile(r'\s+|//.*|;.*|"[^"\n]*"|\d[\w.]*|@?\w+|->|\.\.|[=!<>]=|&&|\|\||.')
_NUMBERS = """
    0 1 2 3 -1 17 256 65537 0.5 -0.0 1e39 1e400 1e-320 inf nan 0x 0xFFFFFFFF 2147483648
    1099511627776 9223372036854775808 1_000 1. .5 007
"""
_FAMILIES = [
    _NUMBERS.split(),
    ["F16", "BF16", "F32", "F64", "I32", "I64", "U32", "Bool"],
    ["+", "-", "*", "/", "%", "==", "!=", "<", "<=", ">", ">=", "&&", "||"],
    ["reverseMode", "forwardMode"],
    ["true", "false"],
    sorted(BUILTINS),
]
_WORDS = """
    let in fn if then else handle with type import as while tensor main _ nn optim random @host
    ( ) [ ] { } < > , : = . .. -> ! " ' \\ # ; // () [] {} "" add sub mul div rem neg
"""
_ODD = "\0\t\r\n\x0b\x1b\x7f\x85\xa0\xe9\u0301\u0663\u200b\u201c\u2028\u202e\u2212\ufeff\U0001f600"
_STRAYS = [*_WORDS.split(), *_ODD, *(family[0] for family in _FAMILIES)]
_SWAPPABLE = {*_FAMILIES[1], *_FAMILIES[2]} - {"<", ">"}
_MUTATIONS = [
    *["kindred"] * 3,
    *("everywhere", "drop", "repeat", "swap", "stray", "graft", "cut", "letter"),
]
_LONGEST_SAMPLE = 800
_CPU_SECONDS = 30
_NATIVE_BUILD_EVERY = 60


@cache
def corpus():
    """The project's short programs and some random ones, in both spellings."""
    texts = [
        path.read_text("utf-8")
        for folder in ("examples", "tests")
        for path in sorted((ROOT / folder).rglob("*.kina"))
    ]
    for page in sorted((ROOT / "docs").glob("*.md")):
        texts += re.findall(r"^```kina\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    texts += map(str, differential.generate(0, 150))
    sources = []
    for text in (re.sub(r"(?m)^\s*//.*\n", "", text) for text in texts):
        with suppress(kina.CompileError):
            if len(text) <= _LONGEST_SAMPLE:
                source = frontend.Source("sample.kina", text)
                frontend.emit_module(source)
                sources += [source, frontend.Source("sample.sexp", frontend.to_sexp(source))]
    return sources


def _kindred(rng, word, tokens):
    """A word of the same kind keeps the syntax, and so reaches the later stages."""
    names = [token for token in tokens if token.isidentifier() and token not in _STRAYS]
    families = _FAMILIES[:1] if word[0].isdigit() else [f for f in _FAMILIES if word in f]
    return rng.choice(families[0] if families else names or _STRAYS)


def _mutate(rng, tokens):
    solid = [n for n, token in enumerate(tokens) if token.strip()] or [0]
    at, other = rng.choice(solid), rng.choice(solid)
    span = slice(at, at + rng.choice([1, 1, 1, 2, 5, 20]))
    match rng.choice(_MUTATIONS):
        case "kindred" if words := [n for n, token in enumerate(tokens) if token[:1].isalnum()]:
            at = rng.choice(words)
            tokens[at] = _kindred(rng, tokens[at], tokens)
        case "everywhere" if words := [w for w in tokens if w.isdigit() or w in _SWAPPABLE]:
            old = rng.choice(words)
            new = _kindred(rng, old, tokens)
            tokens[:] = [new if token == old else token for token in tokens]
        case "drop":
            del tokens[span]
        case "repeat":
            tokens[span] *= rng.choice([2, 2, 3, 150])
        case "swap" if tokens:
            tokens[at], tokens[other] = tokens[other], tokens[at]
        case "stray":
            tokens[at : at + rng.randrange(2)] = [rng.choice(_STRAYS + _FAMILIES[2])]
        case "graft":
            donor = _TOKEN.findall(rng.choice(corpus()).text)
            start = rng.randrange(len(donor))
            tokens[span] = donor[start : start + rng.randrange(1, 12)]
        case "cut":
            del tokens[at:]
        case "letter" if tokens:
            letter = rng.randrange(len(tokens[at]) or 1)
            tokens[at] = tokens[at][:letter] + chr(rng.randrange(128)) + tokens[at][letter + 1 :]


def mutants(seed):
    """No two are the same, and none is a sample as it stands."""
    rng, seen = random.Random(seed), {source.text for source in corpus()}
    while True:
        source = rng.choice(corpus())
        tokens = _TOKEN.findall(source.text)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            _mutate(rng, tokens)
        if (text := "".join(tokens)) not in seen:
            seen.add(text)
            yield frontend.Source(source.name, text)


@contextmanager
def _deadline():
    def hang(*_):
        raise TimeoutError(f"no answer in {_CPU_SECONDS} seconds of processor time")

    previous = signal.signal(signal.SIGVTALRM, hang)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def check(sources, counts, folder):
    """Yields the failures. Every source that checks is lowered, and some are built."""
    target = find_processor("native", find_toolchain())
    for source in sources:
        counts[f"sources in {source.name.partition('.')[2]}"] += 1
        try:
            with _deadline():
                _compile(source, target, counts, folder)
        except Exception:
            yield f"{traceback.format_exc(-4)}{source.name}: {source.text!r}"


def _compile(source, target, counts, folder):
    try:
        module = frontend.emit_module(source).module
    except kina.CompileError as error:
        assert re.match(r"[^\n]*\.(kina|sexp)(:\d+:\d+)?: error: ", str(error)), error
        assert all(line.isprintable() for line in str(error).split("\n")), error
        counts["diagnosed"] += 1
        return
    module.verify()
    if "@device" not in source.text:
        lower(module, target)
        counts["lowered"] += 1
        if counts["lowered"] % _NATIVE_BUILD_EVERY == 0:
            (folder / source.name).write_bytes(source.text.encode())
            _build(folder / source.name, counts)


def _build(path, counts):
    try:
        with compiling(Request(path, {})) as compilation:
            compilation.build("shared", "sample")
        counts["lowered and built"] += 1
    except kina.CompileError as error:
        # A source with no export checks, and is refused only here.
        assert "there is no export to build" in str(error), error
        counts["lowered, with no export to build"] += 1
