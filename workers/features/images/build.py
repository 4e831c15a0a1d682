"""From a loaded tower to the feature, in two parts: the runner needs its feed before it is warm."""

from trunkline.workers.device.traits import traits_of
from trunkline.workers.features.images.encoder import Encoder
from trunkline.workers.features.images.feature import Images
from trunkline.workers.features.images.limits import ImageLimits
from trunkline.workers.features.rank import Rank
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.runner.images import ImageFeed


def build_feed(tower: Tower | None, rows: int) -> ImageFeed:
    if tower is None:
        return ImageFeed()
    return ImageFeed(rows, mrope=tower.mrope is not None, two_way=tower.two_way != "none")


def build_images(
    rank: Rank, model: LanguageModel, tower: Tower, feed: ImageFeed, memory: int, *, alone: bool
) -> Images:
    """With `alone`, each tile has a pass of the tower to itself."""
    gpu = traits_of(rank.cache.device).asynchronous
    limits = ImageLimits.of(tower, model.dtype, rank.limits.step_tokens, memory, gpu=gpu)
    encoder = Encoder(tower, model, feed, 0 if alone else limits.batch_patches, rank.cache.device)
    if gpu:
        encoder.warm_up()
    return Images(tower, encoder, feed, limits, rank.rpc)
