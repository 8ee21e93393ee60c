"""An agent made with OpenAI's Agents SDK, which runs in that SDK's own environment.

Its arguments are the model, the task, and `streamed` or `chained`.
"""

import asyncio
import sys
from pathlib import Path

import agents


@agents.function_tool
def read(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


class Editor:
    def update_file(self, operation):
        path = Path(operation.path)
        path.write_text(agents.apply_diff(path.read_text(), operation.diff))


async def main(model, task, mode):
    agents.set_tracing_disabled(True)
    grammar = {"type": "grammar", "syntax": "regex", "definition": r"(- .+\n)+"}
    tools = [
        *agents.tool_namespace(name="files", description="The project's files.", tools=[read]),
        agents.ApplyPatchTool(Editor()),
        agents.CustomTool("note", "Keeps notes.", lambda _, text: f"Noted {text.count('- ')}.", grammar),
        agents.WebSearchTool(),
    ]
    agent = agents.Agent("Editor", instructions="Edit files.", model=model, tools=tools)
    if mode == "streamed":
        result = agents.Runner.run_streamed(agent, task)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, task, auto_previous_response_id=True)
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
