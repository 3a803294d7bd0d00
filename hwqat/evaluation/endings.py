"""How many of a chat model's sampled answers loop or never stop, which a KL on other text does not show."""

from collections import Counter
from collections.abc import Sequence

from hwqat.inference.answers import answer_length, sample_answers
from hwqat.models.prediction import LanguageModel
from hwqat.output.report import Endings
from hwqat.sources.source import ModelSource

PHRASE, REPEATS = 6, 4  # an answer loops if some phrase of so many tokens comes so often
FORMS = (
    "In a sentence or two, what is {}?",
    "Tell me one surprising fact about {}.",
    "How would you describe {} to a child? Be brief.",
    "Write a short poem about {}.",
    "Give one reason why {} matters.",
)
TOPICS = (
    *("the moon", "a library", "inflation", "a volcano", "jazz", "photosynthesis", "a compiler", "the ocean"),
    *("bread", "democracy", "a vaccine", "chess", "the Roman Empire", "gravity", "a bicycle", "friendship"),
    *("a prime number", "the rainforest", "electricity", "sleep"),
)
QUESTIONS = tuple(
    FORMS[(shift + number) % len(FORMS)].format(topic)
    for shift in range(len(FORMS))
    for number, topic in enumerate(TOPICS)
)


def count_endings(model: LanguageModel, source: ModelSource, count: int, seed: int) -> Endings:
    """Return how the answers to the first `count` questions end."""
    answers = sample_answers(model, source, QUESTIONS[:count], answer_length(source), seed)
    others = [one for one in answers if not loops(one.tokens)]
    unfinished = sum(not one.has_stopped for one in others)
    return Endings(answers=len(answers), looping=len(answers) - len(others), unfinished=unfinished)


def loops(tokens: Sequence[int]) -> bool:
    phrases = Counter(tuple(tokens[start : start + PHRASE]) for start in range(len(tokens) - PHRASE + 1))
    return max(phrases.values(), default=0) >= REPEATS
