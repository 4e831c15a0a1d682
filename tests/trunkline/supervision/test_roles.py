import pytest

from trunkline import commands
from trunkline.cli import launch_settings
from trunkline.flags.given import UsageError
from trunkline.shared.child import StartupError
from trunkline.supervision.machine import Machine
from trunkline.supervision.roles import with_role, with_worker_count

SPLIT = "--prefill-workers 1 --decode-workers 2"


def settings(flags):
    return launch_settings("serve", ["model", *flags.split()], {}).settings


def test_the_prefill_workers_come_first_and_every_worker_is_placed():
    split = with_worker_count(settings(f"{SPLIT} --base-gpu-id 1"))
    roles = [with_role(split, index).disaggregation.role for index in range(split.server.dp_size)]
    assert roles == ["prefill", "decode", "decode"]
    assert [placement.device for (placement,) in Machine(16, 3).placements(split)] == [
        f"cuda:{n}" for n in (1, 2, 1)
    ]
    with pytest.raises(StartupError, match="--base-gpu-id is 1, but only 1"):
        Machine(16, 1).placements(split)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prefill-workers 1", "give both"),
        (f"{SPLIT} --disaggregation-mode decode", "not both"),
        (f"{SPLIT} --dp-size 2", "leave --dp-size out"),
        (f"{SPLIT} --disable-radix-cache", "cannot go with --disable-radix-cache"),
        ("--disaggregation-mode prefill", "goes with `trunkline worker`"),
    ],
)
def test_flags_that_clash_are_named(flags, message):
    with pytest.raises((UsageError, StartupError), match=message):
        commands.serve(settings(flags))
