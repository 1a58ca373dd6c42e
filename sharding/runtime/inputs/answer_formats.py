"""How each family marks its reasoning and its calls of tools. The reader and the grammars derive from this.

In these texts, a newline stands for any white space or none, except at the edge of an argument's value.
NAME is a function's name, KEY an argument's, TYPE its type, INDEX a number and CALLID a call's id.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    after: str = ""  # what leads from the closing to the rest of the answer
    content_opening: str = ""  # with one, an answer has either content or calls
    content_closing: str = ""
    framing: tuple[str, ...] = ()  # further marks that say nothing
    repeats: bool = False  # it may also begin after some content
    is_inline: bool = False  # the template takes it back only as a part of the content


@dataclass(frozen=True)
class Notation:
    """Arguments that are not written as JSON. A text stands bare, and other values are JSON."""

    before: str  # each value
    after: str = ""
    types: tuple[str, ...] = ()  # what TYPE may be; the first is for a text
    item: str | None = None  # the KEY of a list's items, if lists and objects are in this notation too
    quote: str = ""  # with one, it is JSON with these quotes, and with bare keys in alphabetical order


@dataclass(frozen=True)
class CallFormat:
    """A region from `opening` to `closing` has calls, each a head, its arguments and a tail."""

    family: str
    opening: str  # without one, the region is the whole answer
    heads: tuple[str, ...]
    tail: str = ""
    closing: str = ""  # without one, the region ends with its last call
    between: str | None = None  # if a region may have several calls
    around: tuple[str, str] = ("", "")  # all calls of a region
    notation: Notation | None = None
    ids: str | None = None  # as the model expects them in a history

    @property
    def is_json(self) -> bool:
        """Whether a call is one JSON object, with the function's name in it."""
        return self.heads[0].lstrip().startswith("{")


def _tag(name: str, closes: bool = False) -> str:
    return f"<|{'close' if closes else 'open'}|>{name}<|sep|>"


REASONINGS = (
    Reasoning("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Kimi K2, MiniMax M2
    Reasoning(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after="<|start|>assistant",
        content_opening="<|channel|>final<|message|>",
        framing=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        repeats=True,
    ),
    Reasoning("<|channel>thought", "<channel|>", repeats=True),  # Gemma 4
    Reasoning("[THINK]", "[/THINK]", is_inline=True),  # Mistral
    Reasoning("<mm:think>", "</mm:think>"),  # MiniMax M3
    Reasoning("<seed:think>", "</seed:think>"),
    Reasoning(  # Kimi K3
        _tag("think"),
        _tag("think", closes=True),
        after=_tag("response"),
        content_closing=_tag("response", closes=True) + _tag("message", closes=True),
        framing=(_tag("message", closes=True),),
    ),
)

_OBJECT = '\n{"name": "NAME", "arguments": '
_LLAMA = ('\n{"name": "NAME", "parameters": ', _OBJECT)
_LIST = ("\n[", "]")
_XML = Notation("<parameter=KEY>\n", "\n</parameter>\n")
_HARMONY = ("\n<|constrain|>json<|message|>", " json<|message|>", " code<|message|>", "\n<|message|>")
_DEEPSEEK = "<｜tool▁{}｜>".format  # noqa: RUF001
_DSML = "｜DSML｜"  # noqa: RUF001
_M3 = "]<]minimax[>["

HERMES = CallFormat("hermes", "<tool_call>", (_OBJECT,), "}\n", "</tool_call>")  # also Qwen 2.5 and 3
BARE_JSON = CallFormat("llama", "", _LLAMA, "}", between=";\n")
CALL_FORMATS = (
    HERMES,
    CallFormat(  # also Qwen 3.5
        "qwen-coder", "<tool_call>", ("\n<function=NAME>\n",), "</function>\n", "</tool_call>", notation=_XML
    ),
    CallFormat(
        "seed",
        "<seed:tool_call>",
        ("\n<function=NAME>\n",),
        "</function>\n",
        "</seed:tool_call>",
        notation=_XML,
    ),
    CallFormat(
        "glm",
        "<tool_call>",
        ("NAME\n",),
        closing="</tool_call>",
        notation=Notation("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    *(
        CallFormat("gpt-oss", opening, tuple(head + it for it in _HARMONY), closing="<|call|>")
        for channel in ("commentary", "analysis")
        for opening, head in (
            (f"<|channel|>{channel} to=functions.", "NAME"),
            (" to=functions.", f"NAME\n<|channel|>{channel}"),
        )
    ),
    CallFormat(
        "gemma", "<|tool_call>", ("call:NAME",), "", "<tool_call|>", notation=Notation("KEY:", quote='<|"|>')
    ),
    CallFormat("mistral", "[TOOL_CALLS]", ("NAME[ARGS]", "NAME[CALL_ID]CALLID[ARGS]")),
    CallFormat("mistral-nemo", "[TOOL_CALLS]", (_OBJECT,), "}", between=",", around=_LIST),
    CallFormat("granite", "<|tool_call|>", (_OBJECT,), "}", between=",", around=_LIST),
    *(
        CallFormat(
            f"deepseek-{version}",
            _DEEPSEEK("calls▁begin"),
            (f"\n{_DEEPSEEK('call▁begin')}{head}",),
            f"{fence}{_DEEPSEEK('call▁end')}",
            _DEEPSEEK("calls▁end"),
            between="",
        )
        for version, head, fence in (
            ("3", f"function{_DEEPSEEK('sep')}NAME\n```json\n", "\n```"),
            ("3.1", f"NAME{_DEEPSEEK('sep')}", ""),
        )
    ),
    *(
        CallFormat(
            f"deepseek-{version}",
            f"<{dsml}{section}>",
            (f'\n<{dsml}invoke name="NAME">\n',),
            f"</{dsml}invoke>",
            f"</{dsml}{section}>",
            between="",
            around=("", "\n"),
            notation=Notation(
                f'<{dsml}parameter name="KEY" string="TYPE">', f"</{dsml}parameter>\n", ("true", "false")
            ),
        )
        for version, dsml, section in (
            ("3.2", _DSML, "function_calls"),
            ("4", _DSML, "tool_calls"),
            ("4.1", f"{_DSML} ", "calls"),
        )
    ),
    CallFormat(
        "kimi-k2",
        "<|tool_calls_section_begin|>",
        ("\n<|tool_call_begin|>\nfunctions.NAME:INDEX\n<|tool_call_argument_begin|>\n",),
        "\n<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        between="",
        around=("", "\n"),
        ids="functions.NAME:INDEX",
    ),
    CallFormat(
        "kimi-k3",
        _tag("response", closes=True) + _tag("tools"),
        (_tag('call tool="NAME" index="INDEX"'),),
        _tag("call", closes=True),
        _tag("tools", closes=True),
        between="",
        notation=Notation(
            _tag('argument key="KEY" type="TYPE"'),
            _tag("argument", closes=True),
            ("string", "number", "boolean", "null", "object", "array"),
        ),
    ),
    CallFormat("minimax-m1", "<tool_calls>", (_OBJECT,), "}", "</tool_calls>", between="", around=("", "\n")),
    CallFormat(
        "minimax-m2",
        "<minimax:tool_call>",
        ('\n<invoke name="NAME">\n',),
        "</invoke>",
        "</minimax:tool_call>",
        between="",
        around=("", "\n"),
        notation=Notation('<parameter name="KEY">', "</parameter>\n"),
    ),
    CallFormat(
        "minimax-m3",
        f"{_M3}<tool_call>",
        (f'\n{_M3}<invoke name="NAME">',),
        f"{_M3}</invoke>",
        f"{_M3}</tool_call>",
        between="",
        around=("", "\n"),
        notation=Notation(f"{_M3}<KEY>", f"{_M3}</KEY>", item="item"),
    ),
    CallFormat("functionary", "<function=", ("NAME>\n",), "\n", "</function>"),
    # Qwen-Coder often leaves its outer marks out.
    CallFormat("qwen-coder-bare", "<function=", ("NAME>\n",), "", "</function>", notation=_XML),
    CallFormat("llama", "<|python_tag|>", _LLAMA, "}", between=";\n"),
    BARE_JSON,
)

# After these it is a tool's turn. Some checkpoints do not list them as end tokens.
TURN_ENDS = ("<|call|>", "<|return|>", "<|tool_response>", "<|observation|>", "<|eom_id|>")


def texts_in(formats: object) -> Iterator[str]:
    """Every text of these formats."""
    if isinstance(formats, str):
        yield formats
    elif isinstance(formats, Reasoning | CallFormat):
        yield from texts_in(astuple(formats))
    elif isinstance(formats, tuple):
        for part in formats:
            yield from texts_in(part)
