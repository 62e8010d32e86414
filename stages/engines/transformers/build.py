"""Builds the engine's two halves."""

from stages.chat.render import Render
from stages.core.errors import UsageError
from stages.core.meter import Meter
from stages.core.record import AsyncStage, Stage
from stages.engines.build import CpuHalf, EngineSettings, Placement
from stages.engines.transformers.model import gpus
from stages.engines.transformers.model.loading import load_config, load_processor
from stages.engines.transformers.preprocess.candidates import Candidates
from stages.engines.transformers.preprocess.processor import Preprocess
from stages.engines.transformers.preprocess.template import ChatTemplate
from stages.engines.transformers.preprocess.text_layer import TextLayer
from stages.engines.transformers.preprocess.videos import VideoProcessing


def cpu_half(settings: EngineSettings, meter: Meter) -> CpuHalf:
    render, preprocess = processor_stages(settings, meter, with_video=True)
    drafting = [TextLayer(preprocess.tokenizer, preprocess.vocabulary)] if settings.resources.speculation else []
    return CpuHalf(render, [preprocess, *drafting], preprocess.decode, takes_video=bool(preprocess.videos))


def processor_stages(
    settings: EngineSettings, meter: Meter, with_video: bool = False
) -> tuple[list[Stage], Preprocess]:
    """The stages that need the checkpoint's processor, and no weights."""
    model, generation = settings.model, settings.generation
    with meter.phase("loading the processor"):
        config = load_config(settings.checkpoint)
        processor = load_processor(settings.checkpoint)
        template = ChatTemplate(processor, model.chat_template_kwargs, settings.prompt.allow_control_tokens)
        preprocess = Preprocess(processor, config, template.marker, model, generation, meter)
        preprocess.note_cost_of(settings.pan_and_scan)
    if with_video and template.video_marker:
        preprocess.videos = VideoProcessing(processor, settings.video, settings.max_pixels)
    preprocess.thinking = template.thinking
    if generation.max_thinking_tokens is not None and not template.thinking:
        raise UsageError("generation.max_thinking_tokens: this checkpoint has no markers for reasoning")
    render: list[Stage] = [Render(template, meter)]
    if generation.rank:
        render.append(Candidates(template, processor.tokenizer, generation.rank))
    return render, preprocess


def engine(settings: EngineSettings, placement: Placement, meter: Meter) -> AsyncStage:
    check_gpus(settings, placement)
    with meter.phase("importing the engine's libraries"):  # transformers' model code, which a CPU actor does without
        from stages.engines.transformers.start import start_engine
    probe = processor_stages(settings, Meter())[1].probe_request() if settings.model.quantization else None
    return start_engine(settings, placement, probe, meter)


def check_gpus(settings: EngineSettings, placement: Placement) -> None:
    if placement.gpu:
        gpus.require_gpus()
    elif settings.resources.gpus_per_engine is None:
        gpus.count_gpus()  # Ray counts no GPU on a node where it cannot find the driver's libraries


def count_gpus() -> int:
    return gpus.count_gpus()
