"""The accuracy of VQA v2 and TextVQA, with the normalisation of their evaluation server."""

import re
from functools import lru_cache

_NUMBERS = {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}  # noqa: SIM905
_STEMS = {  # the contractions that the server knows, by their endings
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
_CONTRACTIONS = [stem + ending for ending, stems in _STEMS.items() for stem in stems.split()]
_WORDS = (
    {word[:at] + word[at + 1 :]: word for word in _CONTRACTIONS for at, char in enumerate(word) if char == "'"}
    | _NUMBERS
    | {"none": "0", "a": "", "an": "", "the": ""}
)
_MARKS = frozenset(';/[]"{}()=+\\_-><@`!')
_FULL_STOP = re.compile(r"\.(?!\d)")


def vqa_accuracy(reply: str, references: list[str]) -> float:
    """Each reference is left out in turn, and three of the others make a full score."""
    count = len(references)
    matches = list(map(normalised, references)).count(normalised(reply)) if reply else 0
    return (matches * min(3, matches - 1) + (count - matches) * min(3, matches)) / (3 * count)


@lru_cache(maxsize=2**16)
def normalised(answer: str) -> str:
    text = answer.lower().replace(",", "").replace("?", "").replace("'s", " 's")
    text = text.replace("\n", " ").replace("\t", " ").strip()
    # A punctuation mark that occurs beside a space anywhere is deleted. Any other becomes a space.
    marks = {ord(mark): "" if f"{mark} " in text or f" {mark}" in text else " " for mark in _MARKS.intersection(text)}
    words = _FULL_STOP.sub("", text.translate(marks)).split()
    return " ".join(filter(None, (_WORDS.get(word, word) for word in words)))
