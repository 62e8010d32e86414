"""Which option a reply settles on."""

import pytest

from pipeline.results.evaluation.metrics.choice import chosen

OPTIONS = ["a cat", "Dog", "3.5 m", "Both A and B"]
REPLIES = {
    "A": [
        "A cat",
        "The answer is A because it purrs.",
        "Answer: A\nB. Dog is wrong.",
        "A. B would bark.",
        "A is correct.",
    ],
    "B": [
        *["B", "b.", "(B)", "**B**", "B. Dog", "dog.", "Answer: B", "The answer is (B).", "The answer is dog.", "B。"],
        *["B) A dog is there.", "A is wrong. The answer is option B", "The answer is dog, since it barks."],
        *["B. Dog\n\nThe others:\nA. a cat: no\nC. 3.5 m: no", "A. a cat: no\nB. Dog: yes\nSo the answer is B."],
        *[
            "Not (A), but (B).",
            "A cat. Wait, it is dog.",
            "It is not A. It is B.",
            "(B) is the one that barks",
            "Option B",
        ],
    ],
    "C": [
        *[r"\boxed{C}", r"$\boxed{\text{C}}$", r"\[ \boxed{\textbf{(C)}\ 3.5 m} \]", r"So \boxed{3.5 \text{ m}}."],
        *[r"(A) fails, and (B) too, which leaves $\boxed{C}$.", "<answer>C</answer>", "**Final answer:**\n\nC"],
        *["C\nI measured it.", "The answer is C. D would need wings.", "The answer is C, D would need wings."],
        *["The answer is C. Option D would need wings, and (A) is small.", "The answer is C, not D.", "answer: c"],
        *["The answer is C. If it had wings, the answer would be D.", "Answer: C. Some may think the answer is D."],
        *["The correct option is C since it is long.", "I'll go with C.", "Option C is correct. Option D is wrong."],
        *["The answer is C. As for the one with wings, it is D.", "The answer is C. Actually, (D) would need wings."],
        *["Answer: A. No, the answer is C", "B. Wait, no, it's C.", "The answer is A. Actually, C."],
        *["I think it is (A). On second thought, it must be (C).", r"\boxed{A} That was a mistake. \boxed{C}"],
        *["The answer is C. Wait, could it be D? No, D has wings.", "Answer: C\nOption A: small\nOption D: wings"],
    ],
    "D": ["D. Both A and B", "The answer is both A and B."],
    None: [
        *["", "E", "A or B", "A, B", "A dog is there.", "The answer is A dog", "B. a cat", "Not a cat", "A.D. 79"],
        *["The answer is not B", "It is not option B.", "I cannot tell.", "A. a cat\nB. Dog", "Bird", r"\boxed{E}"],
        *["The answer is B or C.", r"\boxed{A} or \boxed{B}", r"\boxed{A, C}", "A and C are correct.", "Is it (B)?"],
        *["The answer is A. Wait, it is not A.", "I don't think the answer is B.", "Option B is wrong."],
        *[
            "A. a cat B. Dog",
            "Dog, a cat or a bird",
            "Dog\n3.5 m",
            "(A) a cat (C) 3.5 m",
            "I see (A) a cat and (B) Dog.",
            "(a) It is 7 m. (b) It is 2 m.",
            "The answer is a matter of taste.",
            "It is vitamin C.",
            "(A) a cat\n(B) Dog\n(C) 3.5 m",
        ],
    ],
}


@pytest.mark.parametrize(("reply", "letter"), [(reply, letter) for letter in REPLIES for reply in REPLIES[letter]])
def test_a_choice_is_read_and_never_guessed(reply, letter):
    assert chosen(reply, OPTIONS) == letter


def test_the_word_i_is_no_option():
    assert [chosen(reply, []) for reply in ("Answer: I think it is B.", "I cannot tell.", "I.")] == ["B", None, "I"]
