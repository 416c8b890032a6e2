"""Install micromamba from conda-forge into the given directory, for a machine that has no conda client."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str) -> None:
    records = await solve(["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


asyncio.run(main(os.path.abspath(sys.argv[1])))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
