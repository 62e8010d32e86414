"""Templates that take a turn's content in one form alone."""

from tests.support.models import families
from tests.support.models.chats import as_row, image, picture, turn
from tests.support.models.harness import Harness

# Like Gemma 4's, it prints a system turn's content as it is.
TEMPLATE = """
{%- for turn in messages -%}
  {%- if turn.role == 'system' or turn.content is string %}{{ turn.content | trim }}{% else -%}
    {%- for part in turn.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor -%}
  {%- endif %}{{ '</s>' }}
{%- endfor -%}
"""


def test_each_role_gets_the_form_that_it_can_print_and_a_printed_list_is_reported(tmp_path):
    harness = Harness(families.llava(tmp_path, template=TEMPLATE))
    assert harness.record(as_row([turn("system", "be brief"), turn("user", "what")])).prompt == "be brief</s>what</s>"
    assert harness.meter.take().notices == []
    harness.record(as_row([turn("system", "like", image(picture(1))), turn("user", "what")]))
    assert "as a Python list" in harness.meter.take().notices[0]


def test_an_option_that_follows_a_control_token_gets_no_space(checkpoint):
    harness = Harness(
        checkpoint("gemma3"), prompt={"raw": "{{ question }}<end_of_turn>"}, generation={"rank": "options"}
    )
    (candidate,) = harness.record({"question": "what", "options": ["cat"]}).request.candidates
    assert families.gemma3_tokenizer().decode(candidate.token_ids) == "cat"
