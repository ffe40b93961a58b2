"""Finds the part of the kernel library that a kernel's machine code can depend on.

A struct, function, alias or macro has no effect unless something names it. A kernel therefore
depends on the declarations that it names, on those that they name, and so on. A name reaches all
its overloads. Every kernel depends on each declaration of any other form, such as an operator or an
enum, so a form that this file does not know can only cost a compilation.
"""

import functools
import re
from dataclasses import dataclass

_COMMENT = r"//[^\n]*|/\*.*?\*/"
_LITERAL = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_OPERATOR = r"\.\.\.|::|->\*?|\.\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%^&|<>=!])=?"
_NUMBER = r"\.?\d(?:[eEpP][-+]|[\w.'])*"
_TOKEN = re.compile(rf"{_COMMENT}|(#[^\n]*|{_NUMBER}|\w*{_LITERAL}\w*|\w+|{_OPERATOR}|\S)", re.S)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

# These match a declaration's outline: its tokens, with everything between brackets left out.
_TEMPLATE = r"(?:template <[^{;]*> )?"
_STRUCT = re.compile(rf"{_TEMPLATE}struct (\w+) (?:<[^{{;]*> )?\{{ \}} ;")
_SPECIALIZATION = re.compile(r"template (<[^{;]*>) struct \w+ < (\w+) <[^{;:]*> \{ \} ;")
_ALIAS = re.compile(rf"{_TEMPLATE}using (\w+) = [^;]* ;")
_FUNCTION = re.compile(r"(?!.*(?:operator|->))[^{;]*[\w>&*] (\w+) \( \) \{ \}")
_MACRO = re.compile(r"#(?:define|undef) (\w+).*")
# A range-based loop and a structured binding use these names without writing them.
_IMPLIED = frozenset({"begin", "end", "get", "tuple_size", "tuple_element"})


@functools.cache
def tokens(text):
    """The text without its comments and layout. A directive is one token."""
    return tuple(filter(None, _TOKEN.findall(text.replace("\\\n", ""))))


def _split(stream):
    """Yields the tokens and the outline of each declaration, and of a namespace's two ends."""
    whole, outline, depth = [], [], 0
    for token in stream:
        whole.append(token)
        opens_namespace = token == "{" and "namespace" in outline
        stands_alone = not outline and token[0] in "#}"
        if depth == 0 and (opens_namespace or stands_alone):
            ends = True
        else:
            depth -= token in _CLOSERS.values()
            if depth == 0:
                outline.append(token)
            depth += token in _CLOSERS
            ends = depth == 0 and (token == ";" or outline[-3:] == [")", "{", "}"])
        if ends:
            yield whole, " ".join(outline)
            whole, outline = [], []
    yield whole, ""


@dataclass(frozen=True)
class _Declaration:
    text: str
    # It matters once all these are named: its own name, and those that its struct needs.
    names: frozenset


def _declarations(preprocessed):
    def declaration(stream, *names):
        text = " ".join(stream)
        # Any pragma but a loop's may act on the code that follows it.
        lasting = re.search("#pragma (?!unroll|GCC unroll|clang loop)", text)
        return _Declaration(text, frozenset(() if lasting else names))

    stream = tokens(preprocessed)
    for macro in filter(None, map(_MACRO.fullmatch, stream)):
        yield _Declaration(macro[0], frozenset([macro[1]]))
    found = list(_split(token for token in stream if not _MACRO.fullmatch(token)))
    aliases = {alias[1] for _, outline in found if (alias := _ALIAS.fullmatch(outline))}
    structs = {struct[1] for _, outline in found if (struct := _STRUCT.fullmatch(outline))}
    for whole, outline in found:
        if struct := _STRUCT.fullmatch(outline):
            names = [struct[1]]
            # `RunFolder<Welford<V>>` matches nothing unless other code names the struct `Welford`.
            special = _SPECIALIZATION.fullmatch(outline)
            if special and special[2] in structs - aliases - {*special[1].split()}:
                names.append(special[2])
            # The table of monoids is a struct with an alias for each, so aliases count one by one.
            body = whole.index("{") + 1
            yield declaration(whole[:body], *names)
            for member, member_outline in _split(whole[body:-2]):
                alias = _ALIAS.fullmatch(member_outline)
                yield declaration(member, *names, *(alias.groups() if alias else ()))
        else:
            named = _ALIAS.fullmatch(outline) or _FUNCTION.fullmatch(outline)
            yield declaration(whole, *(named.groups() if named else ()))


class Library:
    """The library as `g++ -E -P -dD` prints it: expanded, but with its macros still defined."""

    def __init__(self, preprocessed):
        declarations = list(_declarations(preprocessed))
        self._declared = frozenset().union(*(each.names for each in declarations))
        self._declarations = [(each, self._named_in(each.text)) for each in declarations]
        self._reached = functools.cache(self._reach)

    def used_by(self, kernel):
        """The text of all that the kernel's source can depend on, in the library's order."""
        return self._reached(self._named_in(kernel) | _IMPLIED)

    def _named_in(self, text):
        names = set(re.findall(r"\w+", text))
        if "##" in text:
            # Pasting makes a name that begins with its left side, and a parameter can be any text.
            parameters = re.findall(r"\w+", " ".join(re.findall(r"define \w+\(([^)]*)", text)))
            for left in re.findall(r"(\w*)\s*##", text):
                prefix = "" if left in [*parameters, "__VA_ARGS__"] else left
                names.update(name for name in self._declared if name.startswith(prefix))
        return self._declared & names

    def _reach(self, roots):
        names, before = set(roots), None
        while len(names) != before:
            before = len(names)
            # Code names what stands above it, so this order needs few rounds.
            for declaration, named in reversed(self._declarations):
                if declaration.names <= names:
                    names |= named
        return "\n".join(each.text for each, _ in self._declarations if each.names <= names)
