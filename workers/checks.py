"""Settings that cannot be served with. A worker asks as it starts; the doctor too."""

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.workers.models.decoder import Model
from trunkline.workers.models.interface import LanguageModel

_FP8_E4M3 = (8, 9)


def check_settings(settings: Settings, capability: tuple[int, int] | None) -> None:
    """For a GPU of this compute capability, or the CPU. Raises StartupError."""
    if settings.model.pp_size > 1:
        for flag, given in (
            ("--speculative-algorithm", settings.speculation.speculative_algorithm),
            ("--enable-return-routed-experts", settings.model.enable_return_routed_experts),
            ("--enable-deterministic-inference", settings.model.enable_deterministic_inference),
        ):
            if given:
                raise StartupError(f"{flag} does not work with --pp-size; leave one out.")
    if settings.kv_offload.enabled and settings.engine.disable_radix_cache:
        raise StartupError(
            "The hierarchical cache extends the prefix cache; leave out --disable-radix-cache."
        )
    if settings.kv_offload.enabled:
        from trunkline.workers.features.kv_offload.build import check_host_size

        check_host_size(settings)
    if capability is None:
        split = settings.disaggregation
        transfers = split.enabled or split.prefill_workers
        if transfers and split.disaggregation_transfer_backend == "cuda_ipc":
            raise StartupError("--disaggregation-transfer-backend cuda_ipc needs a GPU; use auto")
        return
    if settings.model.dtype == "float32":
        raise StartupError(
            "The GPU's kernels take bfloat16 or float16; change --dtype or --device."
        )
    if settings.engine.cache_type == "fp8_e4m3" and capability < _FP8_E4M3:
        raise StartupError(
            "--kv-cache-dtype fp8_e4m3 needs a GPU of compute capability 8.9 or later; use "
            "fp8_e5m2 on this one."
        )


def check_model(settings: Settings, model: LanguageModel) -> None:
    """Raises StartupError."""
    if not settings.model.enable_deterministic_inference:
        return
    if not isinstance(model, Model):
        raise StartupError(
            "--enable-deterministic-inference does not work with a model that runs transformers' "
            "code; leave it out."
        )
    if any(layer.top for layer in model.all_layers.attention):
        raise StartupError(
            "--enable-deterministic-inference does not work with sparse attention, whose indexer "
            "chooses tokens; leave it out."
        )
