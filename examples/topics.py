"""Tracks topics in a stream of text embeddings while one topic replaces another. The messages are synthetic.

The embedding is the sum of one fixed random vector per word. Any sentence encoder can replace `embed_text`.
"""

import zlib
from collections import Counter

import numpy as np

from streamkm import MiniBatchKMeans

WORDS_BY_TOPIC = {
    "cards": "card lost stolen pin blocked contactless expired replacement",
    "transfers": "transfer pending recipient iban late abroad reference returned",
    "fees": "fee charged rate exchange statement extra refund interest",
    "outage": "app crash login error down screen frozen update",
}
COMMON_WORDS = "my the why is please help today again"
rng = np.random.default_rng(0)


def embed_text(text):
    return sum(np.random.default_rng(zlib.crc32(word.encode())).normal(size=128) for word in text.split())


def generate_message(topic):
    return " ".join([*rng.choice(WORDS_BY_TOPIC[topic].split(), 4), *rng.choice(COMMON_WORDS.split(), 2)])


model = MiniBatchKMeans(n_clusters=3, metric="cosine", half_life=300)
for period, topics in enumerate([["cards", "transfers", "fees"], ["cards", "transfers", "outage"]], 1):
    true_topics = rng.choice(topics, 2000)
    texts = np.array([generate_message(topic) for topic in true_topics])
    vectors = np.array([embed_text(text) for text in texts])
    model.learn_many(vectors)
    labels = model.predict_many(vectors)
    for cluster_id in model.cluster_ids:
        word_counts = Counter(" ".join(texts[labels == cluster_id]).split())
        print(f"period {period}, cluster {cluster_id}:", *(word for word, _ in word_counts.most_common(4)))

correct_count = sum(max(Counter(true_topics[labels == cluster_id]).values()) for cluster_id in set(labels))
print(f"{correct_count / len(true_topics):.0%} of the last period's messages are with their own topic")
