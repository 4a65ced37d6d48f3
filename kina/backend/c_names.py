"""From users' names to identifiers that are safe in C and C++."""

import ctypes
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from kina.backend.native import C_FILES
from kina.errors import CompileError

# Keywords of either language, and what compilers and the standard headers define as macros.
_RESERVED_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    contract_assert decltype default delete do double dynamic_cast else enum explicit export extern
    false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
    operator or or_eq private protected public register reinterpret_cast requires restrict return
    short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void
    volatile while xor xor_eq
    complex errno i386 imaginary linux math_errhandling noreturn stderr stdin stdout unix
    drand48_data fd_mask fd_set max_align_t random_data u_char u_int u_long u_short va_list
    BUFSIZ EDOM EILSEQ EOF ERANGE I INFINITY NAN NDEBUG NFDBITS NULL
    WCONTINUED WEXITED WNOHANG WNOWAIT WSTOPPED WUNTRACED
"""
_RESERVED = re.compile(
    "|".join(
        [
            *_RESERVED_WORDS.split(),
            r"(u_?)?int\w*_t|(s?size|ptrdiff|wchar|char\d+|l*div|time|clock|off|key|id|mode)_t",
            r"(blkcnt|blksize|clockid|dev|[gpu]id|ino|nlink|register|sigset|timer|pthread\w*)_t",
            r"[A-Z][A-Z0-9_]*_(MAX|MIN|WIDTH|ENDIAN|ORDER|SETSIZE)|\w+_BYTES",
            r"(KINA|EXIT|SEEK|FLT|DBL|HUGE|FP|M)_[A-Z0-9][A-Z0-9_]*[A-Z0-9]|M_E",
        ]
    )
)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Scope:
    """Gives out distinct identifiers, each as close as can be to the name asked for."""

    def __init__(self, is_taken: Callable[[str], bool] = lambda _: False) -> None:
        self._is_taken = is_taken
        self._given: set[str] = set()

    def claim(self, name: str, suffixes: Sequence[str] = ()) -> str:
        """An identifier for `name`. It is also kept with each of `suffixes` after it."""
        identifier = re.sub(r"[^A-Za-z0-9_]", "_", name)
        if not re.match(r"_?[a-z]|[A-Z]|_[0-9]", identifier):
            identifier = f"kina_{identifier}"
        if _RESERVED.fullmatch(identifier):
            identifier += "_"
        while not all(self.is_free(identifier + suffix) for suffix in ("", *suffixes)):
            identifier += "_"
        self._given.update(identifier + suffix for suffix in ("", *suffixes))
        return identifier

    def is_free(self, identifier: str) -> bool:
        return identifier not in self._given and not self._is_taken(identifier)


def check_prefix(prefix: str) -> None:
    if not _IDENTIFIER.fullmatch(prefix):
        raise CompileError(
            f"error: the prefix {prefix!r} is not a C identifier\n"
            "help: use ASCII letters, digits and `_`, and no digit first"
        )


def lost_characters(name: str) -> str:
    """Those that become `_`, but for the usual separators of words, which say no more than it."""
    return "".join(dict.fromkeys(re.findall(r"[^A-Za-z0-9_ .-]", name)))


def global_scope(internal_symbols: Iterable[str]) -> Scope:
    """The scope of a library's public names, which must not hide its own or the C library's."""
    taken = _support_names() | set(internal_symbols)
    own = re.compile(r"kina_(gemm|memref|view|table|status)(_\w*[^_])?")
    libm = ctypes.CDLL("libm.so.6")  # A look-up in it goes on to libc.
    return Scope(lambda name: name in taken or bool(own.fullmatch(name)) or hasattr(libm, name))


@cache
def _support_names() -> frozenset[str]:
    texts = (path.read_text("utf-8") for path in C_FILES.values())
    return frozenset(name for text in texts for name in re.findall(r"\bkina_\w+", text))
