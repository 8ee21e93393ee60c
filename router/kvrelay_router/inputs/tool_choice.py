"""What a chat request's tools and constraints mean for its grammar and for the parsing of its answer."""

from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import ChatBody, Function, NamedToolChoice
from kvrelay_router.inputs.conversation import ChatPrompt
from kvrelay_router.inputs.grammar import GrammarBuilder
from kvrelay_router.outputs.answer_parser import AnswerSyntax, Reasoning
from kvrelay_router.outputs.tool_parsers import TOOL_FORMATS


def plan_answer(
    body: ChatBody, prompt: ChatPrompt, builder: GrammarBuilder
) -> tuple[AnswerSyntax | None, str | None]:
    """The answer's syntax, if it is more than text, and its grammar, if it is constrained."""
    functions = _callable_functions(body)
    answer, reasoning, tags = builder.constraint(body), prompt.reasoning, prompt.think_tags
    if not functions:
        syntax = None if reasoning is Reasoning.NONE else AnswerSyntax(reasoning, think_tags=tags)
        return syntax, answer and builder.finish(answer, reasoning, tags)
    is_forced = body.tool_choice not in (None, "auto")
    if prompt.tool_format is None and not is_forced:
        raise RequestError(
            400,
            "This model's way of writing tool calls was not recognised. Start kvrelay with "
            '--tool-call-parser, or set tool_choice to "required" or to one function.',
            param="tool_choice",
        )
    form = prompt.tool_format or TOOL_FORMATS["hermes"]
    parallel = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, NamedToolChoice)
    if is_forced or answer or any(function.strict for function in functions):
        calls = builder.calls(form, functions, parallel=parallel)
        if is_forced:
            answer = builder.opened(form, calls)
        elif answer:
            answer += " | " + builder.opened(form, calls)
        else:
            answer = builder.text_or_calls(form, calls)
    schemas = {function.name: function.parameters or {} for function in functions}
    syntax = AnswerSyntax(reasoning, form, schemas, parallel, tags, is_constrained=bool(answer))
    return syntax, answer and builder.finish(answer, reasoning, tags)


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, NamedToolChoice):
        name = body.tool_choice.function.name
        functions = [function for function in functions if function.name == name]
        if not functions:
            raise RequestError(
                400, f"tool_choice names {name[:100]!r}, which is not in tools.", param="tool_choice"
            )
    if body.tool_choice == "required" and not functions:
        raise RequestError(400, 'tool_choice is "required", but there are no tools.', param="tool_choice")
    return functions
