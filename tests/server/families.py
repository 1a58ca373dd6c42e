"""A chat template for each family's format, with the demands that the published ones make on a history."""

# ruff: noqa: RUF001

import re
from typing import NamedTuple

from tests.runtime import tokenizer_files

THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
BARE = "{{ v if v is string else v | tojson }}"


class Family(NamedTuple):
    marks: str  # its added tokens
    calls: str  # Jinja for the calls of the message `m`
    thought: str = THINK
    prompt: str = ""  # how the template begins an answer
    content: str = "{{ m.content or '' }}"
    macros: str = ""
    is_single: bool = False  # a message has only one call
    has_words: bool = True  # beside a call

    @property
    def template(self):
        return (
            self.macros + "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
            "{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
            "<s>{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}:{% if m.role == 'assistant' %}"
            f"{self.thought}{self.content}{{% if m.tool_calls %}}{self.calls}{{% endif %}}"
            "{% else %}{{ m.content + '' }}{% endif %}</s>{% endfor %}"
            f"{{% if add_generation_prompt %}}<s>assistant:{self.prompt}{{% endif %}}"
        ).replace("\n", "{{ '\\n' }}")


def each_call(body, between=""):
    after = f"{{% if not loop.last %}}{between}{{% endif %}}"
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{body}{after}{{% endfor %}}"


def each_argument(body):
    return f"{{% for k, v in f.arguments.items() %}}{body}{{% endfor %}}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
CODER = each_call(
    "<tool_call>\n<function={{ f.name }}>\n"
    + each_argument(
        "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
    )
    + "</function>\n</tool_call>",
    "\n",
)
GLM = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
DEEPSEEK = (
    "<think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> "
    "<｜tool▁sep｜> ｜DSML｜"
)
M3 = "]<]minimax[>["
FAMILIES = {
    "qwen3": Family(
        "<think> </think> <tool_call> </tool_call>", each_call(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n")
    ),
    "hermes without tokens": Family("", each_call(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n")),
    "qwen3.5": Family("<think> </think> <tool_call> </tool_call>", CODER, prompt="<think>\n"),
    "qwen-coder": Family("<tool_call> </tool_call>", CODER, thought=""),
    "gpt-oss": Family(
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>",
        refusing("m.content and m.thinking") + "{% set f = m.tool_calls[0].function %}"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant{% endif %}",
        content="{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        macros="{% for t in tools or [] %}{{ '' + t.function.description }}{% endfor %}",
        is_single=True,
        has_words=False,
    ),
    "gemma4": Family(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}",
        macros='{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
        "{% for k, it in v | dictsort %}{{ k }}:{{ value(it) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is iterable %}[{% for it in v %}{{ value(it) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
    ),
    "magistral": Family(
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        "{% for part in m.content if part.thinking %}[THINK]{{ part.thinking }}[/THINK]{% endfor %}",
    ),
    "mistral small 3.2": Family(
        "[TOOL_CALLS] [ARGS] [CALL_ID]",
        each_call(
            refusing("c.id | length != 9")
            + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
        ),
        "",
    ),
    "mistral nemo": Family(
        "[TOOL_CALLS]",
        "[TOOL_CALLS][" + each_call(refusing("c.id | length != 9") + OBJECT, ", ") + "]",
        "",
        content="{{ m.content if not m.tool_calls }}",
        has_words=False,
    ),
    "llama3": Family(
        "<|python_tag|>",
        refusing("m.tool_calls | length > 1") + each_call(OBJECT.replace('"arguments"', '"parameters"')),
        "",
        content="{{ m.content if not m.tool_calls }}",
        is_single=True,
        has_words=False,
    ),
    "deepseek-r1": Family(
        DEEPSEEK,
        "{% if m.content is none %}<｜tool▁calls▁begin｜>"
        + each_call(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```"
            "<｜tool▁call▁end｜>",
            "\n",
        )
        + "<｜tool▁calls▁end｜>{% endif %}",
        prompt="<think>\n",
    ),
    "deepseek-v3.1": Family(
        DEEPSEEK,
        "<｜tool▁calls▁begin｜>"
        + each_call("<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>")
        + "<｜tool▁calls▁end｜>",
    ),
    **{
        f"deepseek-v{version}": Family(
            DEEPSEEK,
            f"\n\n<｜DSML｜{section}>\n"
            + each_call(
                '<｜DSML｜invoke name="{{ f.name }}">\n'
                + each_argument(
                    '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
                    f"{BARE}</｜DSML｜parameter>\n"
                )
                + "</｜DSML｜invoke>\n"
            )
            + f"</｜DSML｜{section}>",
        )
        for version, section in (("3.2", "function_calls"), ("4", "tool_calls"))
    },
    **{
        f"glm-{version}": Family(
            GLM,
            each_call(
                f"{space}<tool_call>{{{{ f.name }}}}{space}"
                + each_argument(f"<arg_key>{{{{ k }}}}</arg_key>{space}<arg_value>{BARE}</arg_value>{space}")
                + "</tool_call>"
            ),
        )
        for version, space in (("4.5", "\n"), ("4.7", ""))
    },
    "kimi-k2": Family(
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        "<|tool_calls_section_begin|>"
        + each_call(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            "{{ f.arguments | tojson }}<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
    ),
    "kimi-k3": Family(
        "<|open|> <|close|> <|sep|>",
        "<|open|>tools<|sep|>"
        + each_call(
            '<|open|>call tool="{{ f.name }}" index="{{ loop.index }}"<|sep|>'
            + each_argument(
                '<|open|>argument key="{{ k }}" type="{{ "string" if v is string else "object" }}"<|sep|>'
                f"{BARE}<|close|>argument<|sep|>"
            )
            + "<|close|>call<|sep|>"
        )
        + "<|close|>tools<|sep|>",
        "<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>",
        "<|open|>think<|sep|>",
        "<|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>"
        "{{ '<|close|>message<|sep|>' if not m.tool_calls }}",
    ),
    "minimax-m1": Family("", "<tool_calls>\n" + each_call(f"{OBJECT}\n") + "</tool_calls>"),
    "minimax-m2": Family(
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>\n"
        + each_call(
            '<invoke name="{{ f.name }}">\n'
            + each_argument(f'<parameter name="{{{{ k }}}}">{BARE}</parameter>\n')
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        prompt="<think>\n",
    ),
    "minimax-m3": Family(
        f"<mm:think> </mm:think> {M3} <tool_call> </tool_call>",
        f"{M3}<tool_call>\n"
        + each_call(f'{M3}<invoke name="{{{{ f.name }}}}">{{{{ value(f.arguments) }}}}{M3}</invoke>\n')
        + f"{M3}</tool_call>",
        "{{ '<mm:think>' + m.reasoning_content if m.reasoning_content }}</mm:think>",
        macros="{% macro value(v) %}{% if v is mapping %}{% for k, it in v.items() %}"
        f"{M3}<{{{{ k }}}}>{{{{ value(it) }}}}{M3}</{{{{ k }}}}>{{% endfor %}}"
        "{% elif v is iterable and v is not string %}{% for it in v %}"
        f"{M3}<item>{{{{ value(it) }}}}{M3}</item>{{% endfor %}}"
        f"{{% else %}}{BARE}{{% endif %}}{{% endmacro %}}",
    ),
}
_V4 = FAMILIES["deepseek-v4"]
FAMILIES["deepseek-v4.1"] = _V4._replace(calls=re.sub("(｜DSML｜)(tool_)?", r"\1 ", _V4.calls))


def write_family(folder, family, **settings):
    tokenizer_files.vocabulary_and_merges(folder)
    marks = {"extra_special_tokens": family.marks.split()}
    tokenizer_files.amend(folder, **{"chat_template": family.template, **marks, **settings})
