"""The sizes of the networks. Attribute names are stored keys. Ablations are other values of these settings."""

from dataclasses import dataclass, replace
from typing import Literal

from lidarseg.core.validation import require_condition

MAX_WIDTH, MAX_LAYER_COUNT = 2048, 8
MIN_VOXEL_METERS, MAX_VOXEL_METERS = 0.01, 10
MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 32, 32768


@dataclass(frozen=True)
class EncoderStage:
    """One module of the encoder: an LFA block and, with `attention`, a GFL block."""

    stride: int  # points of the block for each point of this level
    k: tuple[int, ...]  # neighbors at each scale
    widths: tuple[int, ...]  # channels at each scale
    attention: bool = True

    def __post_init__(self) -> None:
        require_condition(0 < len(self.k) == len(self.widths) <= MAX_LAYER_COUNT, "a stage needs one width for each k")
        require_condition(
            all(0 < size <= MAX_WIDTH for size in (self.stride, *self.k, *self.widths)),
            f"a stage's sizes must be 1 to {MAX_WIDTH}",
        )


@dataclass(frozen=True)
class Architecture:
    """3DGTN has `stages`, and AGNet has `agm`."""

    name: str
    stem: int  # AGNet has none if this is 0
    stem_k: int  # neighbors of every point, in 3DGTN's stem and in all of AGNet's modules
    stages: tuple[EncoderStage, ...]
    summary: tuple[int, ...]  # the MLP over the coarsest level and the multi-level global feature
    decoder: tuple[int, ...]  # one width for each stage, coarsest first; AGNet's last MLP; none to classify objects
    head: int
    voxel: float = 0.75  # meters; the network sees one point for each occupied voxel
    points: int = 4096  # voxels in a block
    depth: int = 1  # layers of each graph convolution
    graph: bool = True  # false: a plain MLP of the neighbors, without equation 1's differences
    sampling: Literal["fps", "random"] = "fps"
    ppsa: Literal["patch", "point", "none"] = "patch"  # "point" is ordinary self-attention
    csa: Literal["learned", "sampled", "none"] = "sampled"  # how equation 8 gets to s/8 rows
    multilevel: bool = True
    multiscale: bool = True  # false: each stage keeps only its middle k, at the width of all its scales
    agm: tuple[int, ...] = ()  # the width of each attention graph module
    dropout: float = 0.0  # in the heads for objects

    def __post_init__(self) -> None:
        sizes = (
            self.stem or len(self.agm),
            self.stem_k,
            self.head,
            self.depth,
            *self.summary,
            *self.decoder,
            *self.agm,
        )
        require_condition(
            all(0 < size <= MAX_WIDTH for size in sizes) and self.depth <= MAX_LAYER_COUNT,
            f"a network's sizes must be 1 to {MAX_WIDTH}",
        )
        require_condition(bool(self.stages) != bool(self.agm), "a network needs 'stages' or 'agm', and not both")
        require_condition(bool(self.summary), "a network needs at least one summary layer")
        layers = (self.stages, self.agm, self.summary, self.decoder)
        require_condition(
            max(map(len, layers)) <= MAX_LAYER_COUNT, f"a network's lists hold at most {MAX_LAYER_COUNT} layers"
        )
        has_matching_decoder = bool(self.agm) or len(self.decoder) in (0, len(self.stages))
        require_condition(has_matching_decoder, "the decoder needs one width for each stage")
        require_condition(0 <= self.dropout < 1, "'dropout' must be 0 to below 1")
        require_condition(
            MIN_VOXEL_METERS <= self.voxel <= MAX_VOXEL_METERS,
            f"'voxel' must be {MIN_VOXEL_METERS} to {MAX_VOXEL_METERS} meters",
        )
        require_condition(
            MIN_BLOCK_SIZE <= self.points <= MAX_BLOCK_SIZE, f"'points' must be {MIN_BLOCK_SIZE} to {MAX_BLOCK_SIZE}"
        )
        require_condition(list(self.strides) == sorted(self.strides), "strides must grow from stage to stage")
        if self.agm:
            for name in ("depth", "graph", "sampling", "ppsa", "csa", "multilevel", "multiscale"):
                require_condition(
                    getattr(self, name) == getattr(Architecture, name), f"'{name}' is a setting of 3DGTN only"
                )
        if not self.multiscale:
            stages = (
                replace(stage, k=(stage.k[len(stage.k) // 2],), widths=(sum(stage.widths),)) for stage in self.stages
            )
            object.__setattr__(self, "stages", tuple(stages))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stage.stride for stage in self.stages)


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            "3dgtn",
            stem=32,
            stem_k=8,
            stages=(
                EncoderStage(4, (6, 12), (32, 32), attention=False),
                EncoderStage(16, (6, 12), (64, 32)),
                EncoderStage(64, (6, 12), (64, 64)),
            ),
            summary=(128,),
            decoder=(96, 64, 32),
            head=32,
        ),
        Architecture(
            "3dgtn-paper",
            stem=64,
            stem_k=32,
            stages=(
                EncoderStage(8, (32, 64, 128), (64, 128, 128)),
                EncoderStage(32, (32, 64, 128), (128, 256, 256)),
                EncoderStage(128, (16, 32, 64), (256, 512, 512)),
            ),
            summary=(256, 512, 1024),
            decoder=(512, 256, 128),
            head=128,
            depth=3,
            csa="learned",
        ),
        Architecture("agnet", 32, 20, (), agm=(32, 32, 32), summary=(128,), decoder=(64, 32), head=32, points=2048),
        Architecture("agnet-paper", 0, 20, (), agm=(64, 64, 64), summary=(1024,), decoder=(256, 128), head=128),
    )
}
