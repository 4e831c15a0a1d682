"""Weights in a GPU's layouts but on the CPU, and the tensors that a model holds."""

from dataclasses import fields, is_dataclass

import torch

from trunkline.shared.settings.model import ModelSettings
from trunkline.workers import build
from trunkline.workers.device.traits import HOST
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.layers.quant import QuantLinear
from trunkline.workers.models.decoder import Model
from trunkline.workers.models.loader import load_model, open_source
from trunkline.workers.parallel.group import Group


class Unpacked(PlainKernels):
    def pack(self, weight):
        return weight


class _AnyWeight:
    def check(self, weight):
        assert weight.values.is_contiguous() and weight.scales.is_contiguous()


def load_as_on_a_gpu(folder, group=None, *, predicts=False, **settings):
    """Its tensors can be compared, but it cannot run."""
    kernels, group = Unpacked(), group or Group.single()
    kernels.quant = _AnyWeight()
    return load_model(folder, ModelSettings(**settings), HOST, kernels, group, predicts=predicts)


def refill(parameters, folder, names=None, device=HOST, **settings):
    with open_source(folder, ModelSettings(**settings), device) as source:
        parameters.fill(source, names)


def loaded_parameters(monkeypatch):
    """A list that gets the parameters of each engine that is opened from now on."""
    seen = []

    def load(*arguments, **options):
        loaded = load_model(*arguments, **options)
        seen.append(loaded.parameters)
        return loaded

    monkeypatch.setattr(build, "load_model", load)
    return seen


def tensors_in(part):
    if torch.is_tensor(part):
        yield part
    elif isinstance(part, Model | QuantLinear):
        yield from tensors_in(list(vars(part).values()))
    elif is_dataclass(part):
        yield from tensors_in([getattr(part, field.name) for field in fields(part)])
    elif isinstance(part, list | tuple):
        for each in part:
            yield from tensors_in(each)


def held_bytes(model):
    storages = [tensor.untyped_storage() for tensor in tensors_in(model)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def contents(model):
    """Copies that compare bit for bit, in any type."""
    return [tensor.contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors_in(model)]
