"""Text with choices of line break, and a greedy way to make those choices in linear time."""

from collections.abc import Iterable

COLUMNS = 100
INDENT = 2
_NEVER = 2**40


class Layout:
    width: int = 0
    """On one line. It is huge if there must be a break."""
    head: int = 0
    """The width up to the first place that may break."""
    may_break: bool = False


class Text(Layout):
    def __init__(self, text: str):
        self.text = text
        self.width = self.head = len(text)


class TrailingComma(Layout):
    """It is written only if its group is broken."""

    head = 1


class Break(Layout):
    """A new line if its group is broken, and otherwise `flat`."""

    may_break = True

    def __init__(self, flat: str):
        self.flat, self.width = flat, len(flat)


class NewLine(Layout):
    width, may_break = _NEVER, True


class BlankLine(NewLine):
    pass


class Comment(NewLine):
    def __init__(self, text: str, *, has_own_line: bool):
        self.text, self.has_own_line = text, has_own_line


class Row(Layout):
    def __init__(self, *parts: Layout | str):
        self.parts = [Text(part) if isinstance(part, str) else part for part in parts]
        for part in self.parts:
            self.width += part.width
            if not self.may_break:
                self.head += part.head
                self.may_break = part.may_break


class Indent(Row):
    pass


class Group(Row):
    """On one line if it fits, and otherwise with each of its own breaks taken."""


class Unbroken(Row):
    """On one line, whether or not it fits."""

    def __init__(self, part: Layout):
        super().__init__(part)
        self.head, self.may_break = self.width, False


class Fill(Row):
    """A break that is taken only if the parts after it do not fit on this line."""

    def __init__(self, flat: str, *parts: Layout | str):
        super().__init__(Break(flat), *parts)


class Hang(Row):
    """After a space, unless going to the next line keeps `value` on one line."""

    def __init__(self, value: Layout):
        super().__init__(Break(" "), value)
        self.value = value


class Hug(Row):
    """`hugged` if its first `lead` columns fit on this line, and otherwise `block`."""

    def __init__(self, hugged: Layout, lead: int, block: Layout):
        super().__init__(block)
        self.hugged, self.lead = hugged, lead


def joined(separator: Layout | str, items: Iterable[Layout]) -> Row:
    return Row(*[part for item in items for part in (separator, item)][1:])


def render(layout: Layout) -> str:
    return _Renderer().run(layout)


class _Renderer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.fragments: list[str] = []
        """Those of the last line. Its indentation is written with the first."""
        self.column = 0
        self.pending: list[tuple[Layout, int, bool]] = []
        """Each with its indentation, and whether it is on one line. The next is last."""

    def run(self, root: Layout) -> str:
        self.pending.append((root, 0, False))
        while self.pending:
            layout, indent, is_flat = self.pending.pop()
            match layout:
                case Text():
                    self.write(layout.text)
                case Row():
                    self.open(layout, indent, is_flat)
                case Break() if is_flat:
                    self.write(layout.flat)
                case TrailingComma():
                    self.write("" if is_flat else ",")
                case Comment():
                    self.comment(layout, indent)
                case _:
                    self.start_line(indent)
                    if isinstance(layout, BlankLine) and self.lines:
                        self.lines.append("")
        self.start_line(0)
        return "".join(f"{line}\n" for line in self.lines)

    def open(self, row: Row, indent: int, is_flat: bool) -> None:
        parts, is_flat = row.parts, is_flat or isinstance(row, Unbroken)
        if isinstance(row, Group | Fill | Hang | Hug) and not is_flat:
            is_flat = self.fits(self.column + row.width)
        if isinstance(row, Indent):
            indent += INDENT
        elif isinstance(row, Hang) and not is_flat:
            if self.fits(indent + INDENT + row.value.width):
                indent += INDENT
            else:
                parts = [Text(" "), row.value]
        elif isinstance(row, Hug) and not is_flat and self.column + row.lead <= COLUMNS:
            parts = [row.hugged]
        self.pending += [(part, indent, is_flat) for part in reversed(parts)]

    def fits(self, column: int) -> bool:
        """Whether there is room after `column` for what must follow on the same line."""
        for layout, _, _ in reversed(self.pending):
            column += layout.head
            if layout.may_break or column > COLUMNS:
                break
        return column <= COLUMNS

    def write(self, text: str) -> None:
        if not self.fragments:
            if not (text := text.lstrip(" ")):
                return
            self.fragments.append(" " * self.column)
        self.fragments.append(text)
        self.column += len(text)

    def start_line(self, indent: int) -> None:
        if self.fragments:
            self.lines.append("".join(self.fragments).rstrip(" "))
        self.fragments, self.column = [], indent

    def comment(self, comment: Comment, indent: int) -> None:
        self.start_line(indent)
        if comment.has_own_line:
            self.lines.append(" " * indent + comment.text)
        else:
            self.lines[-1] += f" {comment.text}"
