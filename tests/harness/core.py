"""A gateway's core in the test's own loop, in front of toy workers."""

from tests.harness.texts import model_files
from trunkline.gateway.admission import Admission
from trunkline.gateway.core import Core
from trunkline.gateway.limits.budget import Budget
from trunkline.gateway.request import Caller, Options, Request
from trunkline.shared.settings import Settings


async def core_of(mesh, *workers, answers=None, rates=None):
    pool, admission = await mesh.pool(*workers), Admission(answers or Budget(2**31), rates)
    return Core(Settings(), model_files("smollm2"), pool, mesh.metrics, admission)


def request(*prompts, tenant="a", **options):
    return Request(prompts or ([1, 2, 3],), Caller("test", tenant), Options(**options))
