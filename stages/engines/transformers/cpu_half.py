"""Builds the stages that need the checkpoint's processor, and no weights."""

from stages.engines.checkpoint import Checkpoint
from stages.engines.options import GenerationOptions, ModelOptions
from stages.engines.transformers.candidates import Candidates
from stages.engines.transformers.loading import load_config, load_processor
from stages.engines.transformers.preprocess import Preprocess
from stages.engines.transformers.template import ChatTemplate
from stages.meter import Meter
from stages.prompt import PromptOptions
from stages.record import Stage
from stages.render import Render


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
