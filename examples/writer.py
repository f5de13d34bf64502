"""Summarises a text or a PDF, with no key and no network: `a2ad serve examples/writer.py`.

It shows a durable skill: a recorded step, a question, and an artifact streamed in chunks.
"""

import io
import re
from collections import Counter

from pypdf import PdfReader

from a2ad import Agent, File, Rejected, Run

agent = Agent("Writer", "Summarises a text or a PDF by picking its most telling sentences.")

EXAMPLE = (
    "Tides rise and fall twice a day. The Moon drives the tides. "
    "The Sun helps too. Spring tides come when Sun and Moon line up."
)
NUMBER_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def read_sentences(text: str, files: list[File]) -> list[str]:
    whole = "\n\n".join([text, *map(read_file, files)])
    pieces = re.split(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n", whole)  # noqa: RUF001
    return [" ".join(piece.split()) for piece in pieces if piece.strip()]


def read_file(file: File) -> str:
    if file.data is None:
        raise Rejected("Send the file itself: I do not fetch URLs.")
    try:
        if file.media_type == "application/pdf":
            return "\n".join(page.extract_text() for page in PdfReader(io.BytesIO(file.data)).pages)
        return file.data.decode("utf-8-sig")
    except Exception as error:
        raise Rejected(f"I cannot read {file.name or 'the file'} as a PDF or as UTF-8.") from error


def most_telling(sentences: list[str], count: int) -> list[str]:
    """Those whose longer words recur most in the whole text, in their original order."""
    words = [re.findall(r"\w{4,}", sentence.lower()) for sentence in sentences]
    frequency = Counter(word for sentence in words for word in set(sentence))
    score = [sum(frequency[word] - 1 for word in set(own)) / (len(own) + 2) for own in words]
    best = sorted(range(len(sentences)), key=lambda index: -score[index])[:count]
    return [sentences[index] for index in sorted(best)]


def read_count(answer: str) -> int | None:
    for word in re.findall(r"-?\w+", answer.lower()):
        if word in NUMBER_WORDS:
            return NUMBER_WORDS.index(word) + 1
        if word.isdecimal() and len(word) < 7:
            return int(word)
    return None


@agent.skill(
    durable=True,
    input_modes=["text/plain", "text/markdown", "application/pdf"],
    output_modes=["text/markdown", "text/plain"],
    examples=[EXAMPLE],
)
async def summarise(run: Run) -> None:
    """Summarise a text or a PDF, at a length that you are asked for."""
    sentences = await run.step("read", read_sentences, run.text, run.files)
    if not sentences:
        raise Rejected("There is no text to summarise.")

    question = f"How long should the summary be? Give 1 to {len(sentences)} sentences."
    while not (count := read_count((await run.ask(question)).text)):
        question = "How many sentences? Answer with a number, such as 2."

    await run.status("Writing")
    chosen = await run.step("choose", most_telling, sentences, count)
    async with run.artifact("summary.md", media_type="text/markdown") as out:
        for sentence in chosen:
            await out.write(f"- {sentence}\n")
