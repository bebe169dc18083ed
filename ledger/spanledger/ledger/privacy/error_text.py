"""Shortening an error's message to its opening, without the values in it.

A value is recognised in three ways: by its form, by repeating the text around the error, or by standing where a message
puts its values, in words that errors do not use.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby, takewhile

from spanledger.ledger.diagnosis import UNIT, codes_in, http_status_in
from spanledger.ledger.privacy.credentials import masked

_ELLIPSIS = "…"
MAX_READ_CHARS = 2_000
MAX_KEPT_CHARS = 300
MAX_TEXT_CHARS = 400_000
"""The limit on the text around an error. Comparing with more would hold up the application."""

_REPEATED_WORDS = 3
_SHORT_CHARS = 40
_MAX_RARE_WORDS = 3
_WORDS_IN_A_CAUSE = (2, 3)
_TYPE = r"[\w.]{1,80}(?:Error|Exception|Exit|Exceeded|Interrupt|Command|Timeout)"
_LEADING_TYPE = re.compile(rf"""({_TYPE})(?:: |\(["']?|$)""")
_MESSAGE_FIELD = re.compile(r"""["']message["']: ?(["'])((?:\\.|(?!\1).)*)""")
_NAMED_CODE = re.compile(r"""\b(?:type|code|status|reason)["']?(?:=|: ?["'])(\w+_\w+|missing)\b|\b(SIG[A-Z]{3,5})\b""")
_TOKEN = re.compile(
    rf"""(?P<payload>\{{|```)
    |(?P<plural>\(s?\))
    |(?P<pause>\s*\n\s*|:(?:\s+|$)|\s+-\s+|[.;!?]+(?:\s+|$)|[\[<(])
    |(?P<punctuation>[\s,\])>]+)
    |(?P<status>'[45]\d\d[ A-Za-z]{{0,40}}')
    |(?P<url>['"]?(?P<site>[a-z][a-z\d+]{{1,20}}://)(?:[^\s/]*@)?(?P<host>[\w.-]*)\S*)
    |(?P<quoted>'\[.*?\]'|b?(?P<quote>['"`])(?:\\.|.)*?(?:(?P=quote)(?!\w)|$)|[“‘«].*?(?:[”’»](?!\w)|$))
    |(?P<amount>\d{{1,7}}(?:\.\d{{1,3}})?\ ?(?:{UNIT}|tokens|attempts|retries|tries))
    |(?P<word>[^\W\d]+(?:['-][^\W\d]+)*(?==|[.:;!?]*(?:[\s,()\[\]<>{{]|$)))
    |(?P<assigned>=(?![\s'"\[({{<]|b['"])[^\s,)\]]*)
    |(?P<equals>=)
    |(?P<value>(?:[^\s='"{{(]|(?<=\w)'(?=\w))*[^\s='"{{(.,:;)\]]|\S)""",  # noqa: RUF001 (typographic quotes are meant)
    re.VERBOSE | re.DOTALL,
)
_PLAIN_WORD = re.compile(r"[^\W\d]?[^\W\dA-Z]*(?:['-][a-z]+)?")
_WORDS = re.compile(r"[^\W_]+")

# Words that errors are made of, and that say nothing about a person or their data.
_ERROR_WORDS = frozenset(
    """
    a abort about above accept acceptable access account acquire active additional address after again against agent
    all allocate allow already also alternate an and another answer anthropic any api application are arg args
    argument array as assert assertion assistant at attachment attempt attribute audio auth authenticate
    authentication authorization authorize available await aws azure back backend bad balance base be because bedrock
    been before being below between billing bind block blocked body bool boolean both bound broke broken bucket budget
    buffer build built busy but by byte cache call callable calling can can't cancel cancelled cannot capacity card
    cause certificate chain char character chars chat check child choice chunk class client close code codec column
    command complete completion concurrent condition config configuration configure conflict connect connection
    constraint contain content context converse convert correspond corrupt could couldn't count crash create
    credential credit critical current customer cycle data database dataset date deadline deadlock decline decode
    default defined delete delimiter denied dependency deployment deprecated detail detect device dict dictionary did
    didn't died directory disabled disconnect disk division dns do document does doesn't domain double down download
    due dump duplicate during each early either element else empty enable enabled enclose encode encrypted end
    endpoint enough ensure entity entry eof equal err errno error establish event every exactly exceed exception
    execute execution exhaust exist exit exited expect expire extra fail failure false fatal fetch field file filter
    final find finish first float follow for forbidden foreign format found frame from full function gateway gave
    gemini generate generation get getting give given go gone google got graph greater group grpc had handle handler
    handshake has have header high hit hitting hook host however http https id if illegal image immediately import in
    include included incomplete incorrect increase index input instead insufficient int integer internal interrupt
    into invalid invoice invoke io is isn't issuer it item iterable iteration its job json key keyword kill known
    large larger last later least left length less limit line list literal load local lock long longer look lookup
    loop lost low malformed many map match max maximum may media member memory message method min minimum minute
    mismatch missing mode model moderation module moment more most must name near need negative network new next no
    node non none nor not nothing now null number object occur occurred of off offline on once one only open openai
    operand operation option or order organization os out output over overflow overload own page param parameter parse
    parser part path payload payment peer pending per permission permit pipe plan please policy pool port position
    positional precede preceding precondition prefill previous process product project prompt property protocol
    provide provider proxy query queue quota quote raise range rate reach read ready reason receive recognize record
    recursion redirect reduce reference refusal refuse region reject relation remote repeat reply report request
    require reset resolution resolve resource respond response result retry return role route row rpc run running
    runtime safety said same say schema script search second see send sent sequence serializable serialize server
    service session set setting shell short should shut shutdown shutting signal signature size slow small smaller
    socket some something source space specify spend spent sql ssl stale start state statement status step still stop
    stopped str stream strict string sub subscriptable successful such supply support sync syntax system table take
    task temperature template temporarily temporary terminate text than that the then there think this thought thread
    throttle throttling time timeout tls to token tokenizer too took tool top total traceback trail transaction
    transport tried true try tuple turn type unable unauthenticated unauthorized unavailable undefined unexpected
    unhandled unhashable unicode unique unknown unpack unparsable unprocessable unreachable unrecognized unsupported
    unterminated until up update upload upstream uri url urlopen usage use user valid validate validation value verify
    version video view violate violation wait warning was we went were when where which while whitespace will window
    with within without won't word worker would write written wrong yet you your zero
    """.split()  # noqa: SIM905 (a list would take a line for each word)
)
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z']+")
_ENDINGS = (("s", ""), ("es", ""), ("ies", "y"), ("d", ""), ("ed", ""), ("ied", "y"), ("ing", ""), ("ing", "e"))


class NearbyText:
    """The prompts, answers, and tools' inputs and results that an error might repeat."""

    def __init__(self, texts: Iterable[str] = (), *, is_whole: bool = False, earlier: Iterable[str] = ()) -> None:
        """`is_whole` says that no other text was in play, so that a word which is not here repeats nothing.

        `earlier` is what was kept of earlier errors. An agent shows those to its model, which does not make them text.
        """
        joined, chars = [], 0
        for text in texts:
            joined.append(text[: MAX_TEXT_CHARS - chars])
            if (chars := chars + len(text) + 1) >= MAX_TEXT_CHARS:
                break
        self.is_whole = is_whole and chars < MAX_TEXT_CHARS
        self._short = {_words_of(text) for text in joined if len(text) < _SHORT_CHARS} if is_whole else set()
        self._words, self._earlier = _words_of(" ".join(joined).replace("\\n", " ")), _words_of(" ".join(earlier))

    def repeats(self, phrase: str) -> bool:
        words = _words_of(phrase)
        return not words.isspace() and words in self._words and words not in self._earlier

    def is_all_of_a_text(self, word: str) -> bool:
        """True if a text, such as a tool's argument, is just this word. Even a common word is then a value."""
        return _words_of(word) in self._short and self.repeats(word)


class _Kind(Enum):
    WRITTEN = auto()  # in the source code that raised the error
    PAUSE = auto()
    NEUTRAL = auto()  # punctuation, a code, an amount, or what is left of a value whose form gave it away
    COMMON = auto()
    RARE = auto()
    REPEATED = auto()


_UNSAFE = (_Kind.RARE, _Kind.REPEATED)
_WORD_KINDS = (_Kind.COMMON, *_UNSAFE)
_BETWEEN_CLAUSES = (_Kind.WRITTEN, _Kind.PAUSE)


@dataclass
class _Token:
    kind: _Kind
    text: str


def without_values(message: str, around: NearbyText, *, written: Sequence[str] = ()) -> str:
    """Returns what may be kept of a message. `written` are its pieces that stand in the source code that raised it."""
    whole = masked(message[:MAX_READ_CHARS]).strip()
    types, opening = _split_types(whole)
    tokens = list(_tokens(_with_payloads_message(opening)[: 2 * MAX_KEPT_CHARS], around, written))
    _mark_repeated_phrases(tokens, around)
    is_an_answer = http_status_in(opening) is not None
    kept = types + "".join(_clauses(tokens, around, has_wording=bool(written), is_an_answer=is_an_answer))
    kept = re.sub(rf"{_ELLIPSIS}(?:[\s,]*{_ELLIPSIS})+", _ELLIPSIS, " ".join(kept.split())).rstrip(": ")
    kept = (
        re.sub(rf" ?[(\[<]{_ELLIPSIS}$", f" {_ELLIPSIS}", kept).replace(f"{_ELLIPSIS} {_ELLIPSIS}", _ELLIPSIS).strip()
    )
    if len(kept) > MAX_KEPT_CHARS:
        kept = f"{kept[:MAX_KEPT_CHARS].rpartition(' ')[0]} {_ELLIPSIS}"
    if codes := _lost_codes(whole, kept, around):
        kept += f" ({', '.join(codes[:3])})"
    return kept


def _words_of(text: str) -> str:
    return f" {' '.join(_WORDS.findall(text.lower()))} "


def _split_types(message: str) -> tuple[str, str]:
    """Splits off the error types that many producers put first, as in `KeyError: ...` or `KeyError('...')`."""
    types = ""
    while (found := _LEADING_TYPE.match(message)) and not found[0].startswith("KeyError("):
        rest = message[found.end() :]
        message = rest if "(" not in found[0] else rest.removesuffix(")").rstrip("'\"")
        types += f"{found[1]}: "
    return types, message


def _with_payloads_message(message: str) -> str:
    """Replaces a service's JSON answer by its `message` field, which says what went wrong."""
    before, _, payload = message.partition("{")
    is_an_answer = http_status_in(before) or payload[1:].startswith("error")
    found = _MESSAGE_FIELD.search(payload) if is_an_answer else None
    return f"{before}\n{found[2]}" if found else message


def _tokens(message: str, around: NearbyText, written: Sequence[str]) -> Iterator[_Token]:
    in_code = [(start, start + len(piece)) for piece in written if (start := message.find(piece)) >= 0]
    codes = codes_in(message)
    for found in _TOKEN.finditer(message):
        text, (start, end) = found[0], found.span()
        match found.lastgroup:
            case "payload":
                yield _Token(_Kind.NEUTRAL, _ELLIPSIS)
                return
            case "pause":
                yield _Token(_Kind.PAUSE, text)
            case "punctuation" | "plural" | "amount" | "equals":
                yield _Token(_Kind.NEUTRAL, text)
            case "status" if all(map(_is_error_word, text[4:-1].split())):
                yield _Token(_Kind.NEUTRAL, text)
            case "quoted" if _is_a_term(text[1:-1], around):
                yield _Token(_Kind.NEUTRAL, text)
            case "url" if _is_a_known_site(found["host"], around):
                yield _Token(_Kind.NEUTRAL, f"{found['site']}{found['host']}/{_ELLIPSIS}")
            case "word":
                is_written = any(first <= start and end <= last for first, last in in_code)
                yield _Token(_kind_of_word(text, around, is_written=is_written), text)
            case "assigned":
                yield _Token(_Kind.NEUTRAL, text if (start + 1, end) in codes else f"={_ELLIPSIS}")
            case _:
                opens_with_a_count = start == 0 and re.fullmatch(r"-?\d{1,3}", text) and not around.repeats(text)
                yield _Token(_Kind.NEUTRAL, text if (start, end) in codes or opens_with_a_count else _ELLIPSIS)


def _is_a_term(quoted: str, around: NearbyText) -> bool:
    """True for a quoted name that may be kept, as in `KeyError: 'choices'`, where it alone says what went wrong."""
    return (
        bool(re.fullmatch(r"[a-z_]{4,40}|[A-Z_]{4,40}", quoted))
        and _is_error_word(quoted)
        and not around.repeats(quoted)
    )


def _is_a_known_site(host: str, around: NearbyText) -> bool:
    names = [name for name in host.split(".")[:-1] or [host] if not _is_error_word(name)]
    return around.is_whole and not (around.repeats(host) or any(_repeats_any_of(name, around) for name in names))


def _repeats_any_of(word: str, around: NearbyText) -> bool:
    """True if the nearby text has the word or an uncommon part of it, such as the "ada" of "ada's" or "ada-eu"."""
    parts = (part for part in _WORDS.findall(word) if len(part) > 1 and not _is_error_word(part))
    return any(map(around.repeats, {word, *parts}))


def _kind_of_word(word: str, around: NearbyText, *, is_written: bool) -> _Kind:
    is_common = _is_error_word(word) or re.fullmatch(_TYPE, word)
    if is_written and (is_common or _PLAIN_WORD.fullmatch(word)):
        return _Kind.WRITTEN
    if is_common and not around.is_all_of_a_text(word):
        return _Kind.COMMON
    return _Kind.REPEATED if _repeats_any_of(word, around) else _Kind.WRITTEN if is_written else _Kind.RARE


def _mark_repeated_phrases(tokens: list[_Token], around: NearbyText) -> None:
    """Marks runs of words that the nearby text has too. Any text has single common words, but not runs of them."""
    words = [token for token in tokens if token.kind in _WORD_KINDS]
    for first in range(len(words) - _REPEATED_WORDS + 1):
        phrase = words[first : first + _REPEATED_WORDS]
        if around.repeats(" ".join(word.text for word in phrase)):
            for word in phrase:
                word.kind = _Kind.REPEATED


def _clauses(tokens: list[_Token], around: NearbyText, *, has_wording: bool, is_an_answer: bool) -> Iterator[str]:
    """Yields what is kept of each clause. After the first, that is all or nothing, since a part would outline a text.

    `is_an_answer` says that a service sent the message. Its own wording then follows that of its client.
    """
    before, in_a_value, follows_wording = None, False, False
    for kind, group in groupby(tokens, lambda token: token.kind if token.kind in _BETWEEN_CLAUSES else None):
        clause = list(group)
        text, words = _text_of(clause), [token for token in clause if token.kind in _WORD_KINDS]
        is_common = all(word.kind is _Kind.COMMON for word in words)
        is_a_value = before is _Kind.WRITTEN or (follows_wording and not _may_be_a_cause(words, around))
        if kind is _Kind.WRITTEN:
            yield f" {text}" if in_a_value else text
            in_a_value, follows_wording = False, not is_an_answer
        elif in_a_value:
            pass
        elif not words or (is_common and not is_a_value):
            yield text
        elif before is None and not has_wording:
            opening, in_a_value = _opening(clause, around)
            yield opening
        else:
            opening = _text_of(list(takewhile(lambda token: token.kind not in _UNSAFE, clause)))
            says_something = is_an_answer and before is _Kind.PAUSE and len(opening.split()) > 1
            yield (opening if says_something else " " if text[0] == " " else "") + _ELLIPSIS
            in_a_value = True
        before = kind


def _may_be_a_cause(words: list[_Token], around: NearbyText) -> bool:
    """True if the words after a colon may be an underlying error, such as "connection refused", and not a value."""
    is_of_that_length = len(words) in _WORDS_IN_A_CAUSE or (around.is_whole and len(words) > 1)
    is_errno = [word.text for word in words] in (["Errno"], ["WinError"])
    return is_errno or (is_of_that_length and not around.repeats(" ".join(word.text for word in words)))


def _opening(tokens: list[_Token], around: NearbyText) -> tuple[str, bool]:
    """Returns the first clause and whether it ends in a value. It may go on after one: "order Ada not found"."""
    words = [token for token in tokens if token.kind is not _Kind.NEUTRAL]
    for word in _own_words(words, around):
        word.kind = _Kind.COMMON
    if not (values := [at for at, token in enumerate(tokens) if token.kind in _UNSAFE]):
        return _text_of(tokens), False
    inside, after = tokens[values[0] : values[-1]], tokens[values[-1] + 1 :]
    is_one_value = len(values) <= _MAX_RARE_WORDS and all(token.kind is not _Kind.COMMON for token in inside)
    goes_on = is_one_value and any(token.kind is _Kind.COMMON for token in after)
    return _text_of(tokens[: values[0]]) + _ELLIPSIS + (_text_of(after) if goes_on else ""), not goes_on


def _own_words(words: list[_Token], around: NearbyText) -> list[_Token]:
    """Returns the rare words of an opening that are taken for the error's own, as in "warehouse offline"."""
    rare = [at for at, word in enumerate(words) if word.kind is _Kind.RARE]
    if not rare or any(word.kind is _Kind.REPEATED for word in words[: rare[-1]]):
        return []
    texts = [words[at].text for at in rare]
    # A capital, or two rare words in a row, suggest a name. Beyond ASCII we cannot tell, and a word may be a sentence.
    is_capital_allowed = rare == [0] and len(words) > 1
    may_be_a_name = any(at > 1 and at - 1 in rare for at in rare) or not all(
        text.isascii() and _PLAIN_WORD.fullmatch(text) and (text.islower() or is_capital_allowed) for text in texts
    )
    is_a_subject = rare[-1] < min(2, len(words) - 1)
    is_allowed = is_a_subject or (around.is_whole and len(rare) <= _MAX_RARE_WORDS)
    return [words[at] for at in rare] if is_allowed and not may_be_a_name else []


def _text_of(tokens: list[_Token]) -> str:
    return "".join(token.text for token in tokens)


def _lost_codes(whole: str, kept: str, around: NearbyText) -> list[str]:
    """Returns the codes that were removed with the values, although they tell one failure from another."""
    numbers = [code for code in codes_in(whole).values() if code not in codes_in(kept).values()]
    names = [found[1] or found[2] for found in _NAMED_CODE.finditer(whole) if found[2] or _is_error_word(found[1])]
    lost = [f"with code {number}" for number in numbers if not around.repeats(f"code {number}")]
    return list(dict.fromkeys(lost + [name for name in names if name not in kept and not around.repeats(name)]))


def _is_error_word(word: str) -> bool:
    """True for a word of `_ERROR_WORDS`, or several joined together, as in `rate_limit_error` or `ReadTimeout`."""
    parts = _PART.findall(word.removesuffix("'s")) if word.isascii() else []
    return bool(parts) and all(_is_listed(part.lower()) for part in parts)


def _is_listed(word: str) -> bool:
    stems = (word.removesuffix(ending) + added for ending, added in _ENDINGS if word.endswith(ending))
    return word in _ERROR_WORDS or any(len(stem) > 2 and stem in _ERROR_WORDS for stem in stems)
