"""What the doctor says of drivers, compilers and packages that the tests make up."""

from types import SimpleNamespace

import pytest
import torch

from tests.harness.flags import reading
from trunkline.doctor import command, packages
from trunkline.doctor.driver import check_build, check_driver
from trunkline.doctor.finding import Finding
from trunkline.doctor.packages import check_package
from trunkline.doctor.toolchain import check_c_compiler, check_flashinfer_tools
from trunkline.supervision.machine import Driver, RankPlacement
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels import libraries

OLD, NEW = Driver("550.1", (12, 4)), Driver("580.1", (13, 0))


@pytest.mark.parametrize(
    ("finding", "level", "text"),
    [
        (check_driver(NEW, 1, "auto", None), "ok", "580.1, for CUDA up to 13.0"),
        (check_driver(None, 0, "cpu", None), "ok", "not needed"),
        (check_driver(None, 0, "auto", None), "warning", "run on the CPU"),
        (check_driver(None, 0, "cuda", None), "FAILED", "--gpus all"),
        (check_driver(NEW, 0, "cuda", ""), "FAILED", "CUDA_VISIBLE_DEVICES=''"),
        (check_driver(Driver(problem="mismatch"), 0, "auto", None), "warning", "fails: mismatch"),
        (check_build("2.11", None, NEW, False), "FAILED", "trunkline[cuda]"),
        (check_build("2.11", "13.0", OLD, False), "FAILED", "driver to one for CUDA 13"),
        (check_build("2.11", "13.0", NEW, False), "FAILED", "/dev/nvidia"),
        (check_build("2.11", "13.0", NEW, True), "ok", "CUDA 13.0"),
    ],
)
def test_drivers_and_builds(finding, level, text):
    assert finding.level == level
    assert text in str(finding)


def test_compilers_are_looked_for_as_flashinfer_and_triton_do(tmp_path):
    (folder := tmp_path / "bin").mkdir()

    def findings(**variables):
        variables["PATH"] = str(folder)
        found = check_c_compiler(variables), *check_flashinfer_tools("13.0", variables)
        return {finding.topic: finding for finding in found}

    bare = findings(CUDA_HOME=str(tmp_path))
    assert [one.level for one in bare.values()] == ["FAILED", "warning", "warning", "warning"]
    assert "CUDA toolkit 13.0" in bare["nvcc"].advice
    for name in ("nvcc", "ninja", "c++"):
        (folder / name).write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.1, V13'\n")
        (folder / name).chmod(0o755)
    assert [findings()[name].level for name in ("nvcc", "ninja", "c++")] == ["ok"] * 3
    assert findings(CUDA_HOME=str(tmp_path / "none"))["nvcc"].level == "warning"
    (folder / "nvcc").write_text("#!/bin/sh\necho 'release 12.4, V12.4.131'\n")
    assert "but torch is for CUDA 13.0" in findings()["nvcc"].fact


def test_a_package_that_lacks_a_system_library_names_it(tmp_path, monkeypatch):
    error = "libnuma.so.1: cannot open shared object file"
    (tmp_path / "broken_kernels.py").write_text(f"raise ImportError('Tried:\\n- {error}')")
    monkeypatch.syspath_prepend(tmp_path)
    finding = check_package("broken_kernels", "broken-kernels", "usual")
    assert (finding.level, "system's libnuma" in finding.advice) == ("FAILED", True)
    assert check_package("absent_kernels", "absent-kernels", "usual").advice == "usual"


@pytest.mark.parametrize(
    ("hip", "major", "expected"),
    [
        (None, 7, {"cuda:0": "FAILED"}),
        (None, 8, {"cuda:0": "ok", "sgl_kernel": "warning", "flashinfer": "warning", "nvcc": None}),
        ("7.2", 9, {"cuda:0": "ok", "sgl_kernel": "warning", "nvcc": None}),
    ],
)
def test_a_gpu_without_the_kernel_packages(monkeypatch, hip, major, expected):
    gpu = SimpleNamespace(name="GPU", major=major, minor=5, gcnArchName="gfx950", total_memory=1)
    gpu.multi_processor_count = gpu.shared_memory_per_block_optin = 1
    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=None if hip else "13.0", hip=hip))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(packages, "try_kernels", lambda *_, **__: Finding("ok", "kernels", ""))
    monkeypatch.setattr(libraries, "_import", lambda _: "it is not installed")
    found = command._check_gpus([RankPlacement("cuda:0", 1, 1)], portable=False)
    levels = {finding.topic: finding.level for finding in found}
    traits_of.cache_clear()
    assert {topic: levels.get(topic) for topic in expected} == expected


def test_a_report_on_this_machine(tiny_model, tmp_path, capsys):
    assert command.run(reading(f"{tiny_model} --device cpu --port 0")) == 0
    report = capsys.readouterr().out
    assert "LlamaForCausalLM" in report
    assert "Failures: 0. Warnings: 0." in report
    assert command.run(reading(f"{tiny_model} --device cpu --port 0 --tool-call-parser x")) == 1
    assert "--tool-call-parser x is unknown" in capsys.readouterr().out
    (tmp_path / "config.json").write_text('{"architectures": ["ViTModel"]}')
    assert command.run(reading(f"{tmp_path} --device cpu --port 0")) == 1
    assert "its architecture is ViTModel" in capsys.readouterr().out
