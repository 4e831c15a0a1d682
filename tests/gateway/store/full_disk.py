"""Run by `test_records.py` on a small disk, which the store fills, and then another program."""

import asyncio
import contextlib
import itertools
import sys
from pathlib import Path

from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.records import Kind, open_records
from trunkline.shared.settings.store import StoreSettings

NOTE = Kind("note", 1, str)
TEXT = "x" * 300_000


async def opened(disk):
    records = open_records(StoreSettings(data_dir=str(disk / "data")))
    await records.start()
    return records


async def refused(write):
    try:
        await write
    except ApiError as error:
        assert (error.status, error.code) == (503, "store_full"), error
        return True
    return False


def use_up(disk):
    with contextlib.suppress(OSError), (disk / "other").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


async def main(disk):
    one, other = await opened(disk), await opened(disk)
    await one.put(NOTE, "", "status", "running")
    for count in itertools.count():
        if await refused(one.put(NOTE, "", str(count), TEXT)):
            break
    assert count > 20
    for name in range(6):
        use_up(disk)
        assert await refused(other.put(NOTE, "", "new", TEXT * 20))
        assert await other.get(NOTE, "", str(name)) == TEXT
        assert await other.update(NOTE, "", "status", lambda old: old + "!")
        assert await one.delete(NOTE, "", str(name))
        if name % 2:  # a restart
            await one.close()
            await other.close()
            use_up(disk)
            one, other = await opened(disk), await opened(disk)
    use_up(disk)
    assert await refused(one.put(NOTE, "", "new", TEXT * 20))
    for name in range(6, count):
        assert await other.get(NOTE, "", str(name)) == TEXT
        assert await other.delete(NOTE, "", str(name))
    await one.check()
    await one.put(NOTE, "", "new", TEXT * 10)  # in the room that deleting gave back
    assert await other.get(NOTE, "", "status") == "running!!!!!!"
    await one.close()
    await other.close()


asyncio.run(main(Path(sys.argv[1])))
