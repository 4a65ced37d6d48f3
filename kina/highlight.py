"""A Pygments lexer. Pygments loads every plug-in to guess a language, so it imports no compiler."""

from pygments import token
from pygments.lexer import RegexLexer


class KinaLexer(RegexLexer):
    name = "Kina"
    aliases = ["kina"]  # noqa: RUF012
    filenames = ["*.kina"]  # noqa: RUF012
    tokens = {  # noqa: RUF012
        "root": [
            (r"\s+", token.Whitespace),
            (r"//.*", token.Comment.Single),
            (r'"(?:[^"\\\n]|\\.)*"', token.String),
            (r"0[xX][0-9a-fA-F]+|\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", token.Number),
            (r"(?:as|else|fn|handle|if|import|in|let|then|type|while|with)\b", token.Keyword),
            (r"(?:tensor|F16|BF16|F32|F64|I8|I32|I64|U8|U32|Bool)\b", token.Keyword.Type),
            (r"(?:true|false|none|inf|nan|pi|@host|@device)\b", token.Keyword.Constant),
            (r"(?:reverseMode|forwardMode)\b", token.Name.Builtin),
            (r"[A-Za-z_]\w*(?=\()", token.Name.Function),
            (r"[A-Za-z_]\w*", token.Name),
            (r"->|\.\.\.?|&&|\|\||[=!<>]=?|[-+*/%?]", token.Operator),
            (r"[.,:()\[\]{}]", token.Punctuation),
        ]
    }
