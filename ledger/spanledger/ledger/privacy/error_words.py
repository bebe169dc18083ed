"""Words that errors are made of, and that say nothing about a person or their data."""

import re

_WORDS = frozenset(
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


def is_error_word(word: str) -> bool:
    """True also for such words joined together, as in `rate_limit_error` or `ReadTimeout`."""
    parts = _PART.findall(word.removesuffix("'s")) if word.isascii() else []
    return bool(parts) and all(_is_listed(part.lower()) for part in parts)


def _is_listed(word: str) -> bool:
    stems = (word.removesuffix(ending) + added for ending, added in _ENDINGS if word.endswith(ending))
    return word in _WORDS or any(len(stem) > 2 and stem in _WORDS for stem in stems)
