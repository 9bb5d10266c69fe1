import asyncio
import hashlib

import numpy as np
import pytest

from agentserve import SetupError
from agentserve.registry.ranking import DEFAULT_MODEL, Embedder, Index, Passage, passage_text

ENTRIES = {
    "weather": [
        Passage(None, passage_text("skyWatch", "Forecasts for any city.")),
        Passage("rain", passage_text("rain", "Chance of rain by the hour.")),
        Passage("pollen", passage_text("pollen_count", "Pollen levels for people with allergies.")),
    ],
    "money": [Passage(None, passage_text("fx", "Converts between currencies at the café rate."))],
    "translate": [Passage(None, passage_text("翻訳", "日本語を英語に翻訳する"))],
}


async def put(index, entry_id, passages, vectors=b""):
    """The new vectors, if those given would not do."""
    return (await index.put([(entry_id, passages, vectors)])).get(entry_id)


async def filled(embedder=None):
    index = Index(embedder)
    for entry_id, passages in ENTRIES.items():
        await put(index, entry_id, passages)
    return index


async def found(index, query, accept=lambda entry_id: True, limit=5):
    return [match.entry_id for match in await index.search(query, accept, limit)]


async def test_words_match_by_stem_case_and_accent_in_any_script():
    index = await filled()
    for query, expected in [
        ("Can you CONVERT a currency for me?", ["money"]),
        ("cafe", ["money"]),
        ("sky", ["weather"]),
        ("英語", ["translate"]),
        ("the of a", []),
        ("", []),
    ]:
        assert await found(index, query) == expected


async def test_skills_are_scored_from_0_to_1():
    (match,) = await (await filled()).search("pollen levels for an allergy, or rain", bool, 5)
    assert [skill for skill, _ in match.skills] == ["pollen", "rain"]
    assert 1 > match.score == match.skills[0][1] > match.skills[1][1] > 0


async def test_a_single_entry_still_scores_well():
    index = Index()
    await put(index, "money", ENTRIES["money"])
    assert (await index.search("convert currency", bool, 1))[0].score > 0.7


async def test_entries_are_replaced_and_removed():
    index = await filled()
    await put(index, "money", [Passage(None, "Pollen futures")])
    index.remove("weather")
    index.remove("never there")
    assert (await found(index, "pollen"), await found(index, "currency rain")) == (["money"], [])


async def test_a_filter_reaches_past_the_best_candidates():
    index = Index()
    for number in range(100):
        await put(index, str(number), [Passage(None, "tea " + "and cake " * number)])
    assert await found(index, "tea", limit=2) == ["0", "1"]
    assert await found(index, "tea", lambda entry_id: int(entry_id) > 97, 2) == ["98", "99"]


class Topics:
    """A model that knows three topics. A text's vector is the mean of its words'."""

    dimensions, fingerprint = 3, b"topics"

    def embed(self, text):
        known = {"umbrella": [1, 0, 0], "rain": [1, 0, 0], "euros": [0, 1, 0], "trip": [0, 0, 1]}
        known |= {"yen": known["euros"], "outing": [0.5, 0, 1]}
        words = np.array(
            [known[word] for word in text.replace(".", " ").split() if word in known], np.float32
        )
        vectors = np.vstack([words.mean(axis=0), words])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def test_one_word_of_a_long_query_counts_beside_the_whole():
    index = Index(Topics())
    for name in ("rain", "outing", "yen"):
        await put(index, name, [Passage("skill", name)])
    matches = await index.search("umbrella euros euros trip", bool, 5)
    # Halfway between the cosine with the whole query and that with its nearest word.
    whole = 1 / 6**0.5
    assert [(match.entry_id, match.score, match.skills[0][1]) for match in matches] == [
        (name, pytest.approx(score, abs=1e-3), pytest.approx(score, abs=1e-3))
        for name, score in (("yen", whole + 0.5), ("outing", 0.7211), ("rain", whole / 2 + 0.5))
    ]
    assert await found(index, "euros") == ["yen"]


async def test_vectors_that_a_release_made_in_another_way_are_made_again():
    index, passages = Index(Topics()), [Passage(None, "rain")]
    stamp = hashlib.sha256(b"topics['rain']").digest()[:16]
    stored = stamp + np.array([0, 1, 0], "<f2").tobytes()
    assert await put(index, "sky", passages, stored) == await index.prepare(passages)
    assert (await found(index, "umbrella"), await found(index, "euros")) == (["sky"], [])


def test_a_model_that_cannot_be_had_is_explained(tmp_path):
    with pytest.raises(SetupError, match="has no onnx/model"):
        Embedder.load(str(tmp_path))
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("not a model")
    with pytest.raises(SetupError, match="cannot be loaded"):
        Embedder.load(str(tmp_path))


async def test_a_hub_that_is_out_of_reach_is_asked_only_once(site, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", site.url + "/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    site.put("/onnx/model_quantized.onnx", lambda writer: asyncio.sleep(0))
    with pytest.raises(SetupError, match="a/model cannot be loaded"):
        await asyncio.to_thread(Embedder.load, "a/model")
    assert len(site.seen) == 1


@pytest.mark.slow
async def test_embeddings_find_meaning_and_are_reused_until_the_text_changes():
    index = await filled(Embedder.load(DEFAULT_MODEL))
    best = (await index.search("will I need an umbrella", bool, 1))[0]
    assert (best.entry_id, best.skills[0][0], 0 < best.score < 1) == ("weather", "rain", True)
    assert (await found(index, "dollars to yen"))[0] == "money"

    stored = await index.prepare(ENTRIES["money"])
    for number in range(100):
        assert await put(index, f"copy {number}", ENTRIES["money"], stored) is None
    assert await put(index, "money", ENTRIES["weather"], stored) == await index.prepare(ENTRIES["weather"])
    index.remove("weather")
    assert await found(index, "will I need an umbrella", limit=1) == ["money"]
