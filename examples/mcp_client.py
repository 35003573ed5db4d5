"""Analyse a CSV through `hutch mcp`, and save the plot here as sales.png.

Needs `pip install '.[mcp]' pandas matplotlib`, in hutch's checkout.
"""

import asyncio
import base64
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

CALLS = [
    ("write_file", {"path": "sales.csv", "content": "city,sales\nOslo,3\nLima,5\nOslo,4\n"}),
    ("run_code", {"code": "import pandas as pd\nrows = pd.read_csv('sales.csv')\nrows"}),
    ("run_code", {"code": "rows.groupby('city').sales.sum().plot.bar(title='Sales', rot=0)"}),
]


async def main():
    server = StdioServerParameters(command=sys.executable, args=["-m", "hutch", "mcp"])
    async with Client(server) as client:
        for name, arguments in CALLS:
            for block in (await client.call_tool(name, arguments)).content:
                if block.type == "image":
                    Path("sales.png").write_bytes(base64.b64decode(block.data))
                else:
                    print(block.text)


asyncio.run(main())
