"""Settings of the images that requests bring."""

import re
from dataclasses import dataclass
from typing import Any

from trunkline.shared.settings.declare import setting

_DEFAULT_IMAGES = 999  # as in vLLM
_HOST = re.compile(r"\*|[^\s/:@*\[\]]+|\[?[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,7}\]?")


@dataclass(frozen=True)
class MediaSettings:
    language_model_only: bool = setting(
        False, "Load no vision tower, which leaves more memory for the cache, and take only text."
    )
    limit_mm_per_prompt: dict[str, Any] | None = setting(  # noqa: RUF009
        None,
        f'The most images in a request, as `{{"image": 4}}`. Default: {_DEFAULT_IMAGES}. '
        "0 means `--language-model-only`.",
    )
    mm_processor_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "Fields that replace those of the image processor's config, such as `max_pixels`."
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (),
        "Hosts that an image's URL may name. `*` means any with a public address. Default: none, "
        "so that images come only as data.",
    )
    media_timeout: float = setting(
        10.0, "Seconds that fetching an image may take.", minimum=0.01, maximum=3600
    )
    max_image_mb: int = setting(32, "MiB of one image's file.", minimum=1, maximum=1024)
    max_image_pixels: int = setting(
        2**26, "Pixels of one image, as it is sent. A request may have 16 times as many.", minimum=1
    )
    max_image_memory_mb: int = setting(
        4096,
        "MiB in each gateway for the images of requests in flight. One key may fill half.",
        minimum=16,
    )
    mm_processor_cache_gb: float = setting(
        0.5, "GiB in each gateway for the pixels of images that it has seen.", minimum=0
    )

    def __post_init__(self) -> None:
        if type(count := self._count()) is not int or count < 0:
            raise ValueError(
                f"image in --limit-mm-per-prompt must be a whole number from 0, not {count!r}"
            )
        for host in self.hosts:
            if not _HOST.fullmatch(host):
                raise ValueError(
                    f"--allowed-media-domains takes hosts such as example.com, or *, not {host!r}"
                )

    @property
    def max_images(self) -> int:
        """In one request. With 0, workers load no vision tower."""
        return 0 if self.language_model_only else int(self._count())

    @property
    def hosts(self) -> list[str]:
        parts = (part.strip() for value in self.allowed_media_domains for part in value.split(","))
        return [part for part in parts if part]

    def _count(self) -> Any:
        """vLLM also takes `{"count": 4, "width": 512}`, whose sizes only tune its profiling."""
        limit = (self.limit_mm_per_prompt or {}).get("image", _DEFAULT_IMAGES)
        return limit.get("count", _DEFAULT_IMAGES) if isinstance(limit, dict) else limit
