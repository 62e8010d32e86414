"""Builds the stages that need the checkpoint's processor, and no weights."""

from stages.chat.prompt import PromptOptions
from stages.chat.render import Render
from stages.core.meter import Meter
from stages.core.record import Stage
from stages.engines.checkpoint import Checkpoint
from stages.engines.options import GenerationOptions, ModelOptions
from stages.engines.transformers.model.loading import load_config, load_processor
from stages.engines.transformers.processing.candidates import Candidates
from stages.engines.transformers.processing.preprocess import Preprocess
from stages.engines.transformers.processing.template import ChatTemplate


def cpu_half(
    checkpoint: Checkpoint, model: ModelOptions, prompt: PromptOptions, generation: GenerationOptions, meter: Meter
) -> tuple[list[Stage], Preprocess]:
    config = load_config(checkpoint)
    processor = load_processor(checkpoint)
    template = ChatTemplate(processor, model.chat_template_kwargs, prompt.allow_control_tokens)
    render: list[Stage] = [Render(template, meter)]
    if generation.rank:
        render.append(Candidates(template, processor.tokenizer, generation.rank))
    return render, Preprocess(processor, config, template.marker, model, generation, meter)
