"""Text to tokens, for both syntaxes of the language."""

import math
import re
import unicodedata
from typing import NamedTuple

from kina import limits
from kina.dialects.kina import Placement
from kina.frontend.diagnostics import Code, Failure, suggestion
from kina.frontend.source import Source, Span
from kina.names import KEYWORDS, WORD_CONSTANTS

Constant = bool | int | float | str | Placement

CONSTANTS: dict[str, Constant] = {
    **WORD_CONSTANTS,
    **{placement.value: placement for placement in Placement},
}


class Token(NamedTuple):
    kind: str
    """`name`, `literal`, `comment` or `end`, or else the text of a keyword or a symbol."""
    text: str
    span: Span


def _token_pattern(comment: str, sign: str) -> re.Pattern[str]:
    return re.compile(
        rf"""[ \t\r\n\f]*(?:
          (?P<comment>{comment}[^\r\n]*)
        | (?P<number>{sign}(?:0[xX]\w*|[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?\w*))
        | (?P<word>@?[A-Za-z_]\w*)
        | (?P<string>"(?:[^"\\\r\n]|\\[^\r\n])*+")
        | (?P<symbol>->|\.\.\.?|[=!<>]=|&&|\|\||/(?!\*)|[-+*%<>=!?.,:()\[\]{{}}])
        | (?P<end>\Z)
        | (?P<stray>.))""",
        re.VERBOSE | re.ASCII,
    )


_KINA = _token_pattern("//", "")
_SEXP = _token_pattern(";", "-?")
_NUMBER = re.compile(r"-?(0[xX][0-9a-fA-F]+|[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?)")
_ESCAPE = re.compile(r"\\(.)")


def tokenize(source: Source, *, comments: bool = False, strays: bool = False) -> list[Token]:
    """The tokens of `source`, the last of kind `end`. With `strays`, a bad character is one too."""
    if len(source.text) > limits.SOURCE_CHARACTERS:
        message = f"the file is longer than {limits.SOURCE_CHARACTERS:,} characters"
        help = "pass data as inputs, and split code into files"
        raise Failure.at(Span(source, 0, 1), Code.SOURCE_SIZE, message, help)
    tokens: list[Token] = []
    for match in (_SEXP if source.is_sexp else _KINA).finditer(source.text, source.line_starts[0]):
        kind = match.lastgroup or ""
        text, span = match[kind], Span(source, *match.span(kind))
        if kind == "symbol" or text in KEYWORDS:
            kind = text
        elif kind == "word":
            kind = "literal" if text in CONSTANTS or text[0] == "@" else "name"
        elif kind in ("number", "string"):
            kind = "literal"
        elif kind == "stray" and not strays:
            raise stray_failure(span)
        elif kind == "end":
            break
        if comments or kind != "comment":
            tokens.append(Token(kind, text, span))
    # An error at the end of the file points just after the last thing written.
    end = tokens[-1].span.end if tokens else len(source.text)
    return [*tokens, Token("end", "", Span(source, end, end))]


def literal_value(token: Token) -> Constant:
    text, span = token.text, token.span
    if text in CONSTANTS:
        return CONSTANTS[text]
    if text[0] == "@":
        help = suggestion(text, CONSTANTS) or "write `@host` or `@device`"
        raise Failure.at(span, Code.LITERAL, f"`{text}` is not a placement", help)
    if text[0] != '"':
        return _number(text, span)
    for escape in _ESCAPE.finditer(text):
        if escape[1] not in '"\\':
            help = 'a string has only the escapes `\\"` and `\\\\`; write a path with `/`'
            raise Failure.at(span, Code.LITERAL, f"`{escape[0]}` is not an escape", help)
    return _ESCAPE.sub(r"\1", text[1:-1])


def _number(text: str, span: Span) -> int | float:
    if not _NUMBER.fullmatch(text):
        help = "write a number as in `12`, `0xFF`, `0.5` or `1e-3`, with no suffix"
        raise Failure.at(span, Code.LITERAL, "this is not a number", help)
    is_hex = "x" in text.lower()
    if not is_hex and not text.lstrip("-").isdigit():
        if math.isinf(double := float(text)):
            raise Failure.at(span, Code.LITERAL, "this is too large for a double", "write `inf`")
        return double
    if len(text) <= limits.INTEGER_BITS:
        integer = int(text, 16 if is_hex else 10)
        if integer.bit_length() <= limits.INTEGER_BITS:
            return integer
    message = f"this integer has more than {limits.INTEGER_BITS} bits"
    raise Failure.at(span, Code.VALUE_SIZE, message, "write it with an exponent, as a double")


_STRAY_HELP = {
    "&": "write `&&` for Bool, or `bit_and(a, b)` for integers",
    "|": "write `||` for Bool, or `bit_or(a, b)` for integers",
    "^": "write `pow(a, b)` or `bit_xor(a, b)`",
    "@": "write `matmul(a, b)` for a product, and `@host` or `@device` for a placement",
    "~": "write `!` for Bool",
    ";": "a `let` ends with `in`",
    "'": 'a string is written in double quotes: `"`',
    "\N{MULTIPLICATION SIGN}": "write `*`",
}


def stray_failure(span: Span) -> Failure:
    character = span.text
    if character == '"':
        help = 'close it with `"` on the same line'
        return Failure.at(span, Code.LITERAL, "this string does not end", help)
    if character == "\0" or span.source.text.startswith("\xff\xfe"):
        message = "the text has a NUL or a byte-order mark of UTF-16, and Kina source is UTF-8"
        return Failure.at(span, Code.ENCODING, message, "save the file as UTF-8")

    name = unicodedata.name(character, "control character").lower()
    code = f"U+{ord(character):04X}"
    message, help = f"unexpected character {code} ({name})", "remove it"
    if character in "#/":
        message = f"`{'#' if character == '#' else '/*'}` does not start a comment"
        help = f"a comment starts with `{';' if span.source.is_sexp else '//'}`"
    elif character.isascii() and character.isprintable():
        message = f"unexpected character `{character}`"
    elif "quotation mark" in name:
        message, help = f"`{character}` is a curly quote ({code})", 'write a straight one: `"`'
    elif "minus" in name or unicodedata.category(character) == "Pd":
        message, help = f"`{character}` is a Unicode minus or dash ({code})", "write `-`"
    elif character.isspace():
        help = "write an ordinary space"
    elif character.isalnum():
        help = "a name has only ASCII letters, digits and `_`"
    return Failure.at(span, Code.CHARACTER, message, _STRAY_HELP.get(character, help))
