import asyncio
import json
import os
import sys

import pytest

from tests.support.cli import CHEAP, ROOT

mcp = pytest.importorskip("mcp")

ONE_CALL = "def custom_kernel(data):\n    return data.cumsum(dim=1)\n"


def test_the_sdk_client_goes_from_next_to_submit(tmp_path):
    arguments = ["-m", "harness", "-C", str(tmp_path), "mcp", *map(str, CHEAP)]
    server = mcp.StdioServerParameters(
        command=sys.executable, args=arguments, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )

    async def session():
        async with mcp.Client(server) as client:

            async def call(tool, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                assert result.is_error == fails, result
                return result.content[0].text if fails else json.loads(result.content[0].text)

            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert "kernel.py" in tools["submit"].input_schema["properties"]["files"]["description"]

            handout = await call("next", to="work/1")
            assert handout["assignment"] in handout["brief"]
            parent = await call("show", id=handout["parent"][:8], source=True)
            assert (tmp_path / "work/1/kernel.py").read_text() == parent["files"]["kernel.py"]

            (tmp_path / "work/1/kernel.py").write_text(ONE_CALL + "# By way of MCP.\n")
            record = await call("submit", path="work/1", assignment=handout["assignment"], note="One call.")
            assert (record["status"], record["origin"]) == ("ok", "submitted")
            assert record["parents"] == handout["parents"]
            assert record["id"] in [row["id"] for row in await call("leaderboard")]
            assert record["idea"] in [idea["name"] for idea in await call("ideas")]
            assert (await call("evaluate", files={"kernel.py": "def ("}))["status"] == "build_error"

            assert "No candidate" in await call("show", True, id="zz")
            assert "cannot name" in await call("submit", True, files={"../kernel.py": ONE_CALL})
            for folder in ("candidates/archive/new", "../elsewhere", "prompts"):
                assert "of your own" in await call("next", True, to=folder)

    asyncio.run(session())
